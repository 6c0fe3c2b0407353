"""Choosing a run's lexicon: ``--lexicon``, the corpus's, the stored model's, or letters."""

from pathlib import Path

from halfstep.data.text import lexicon as lexicons
from halfstep.data.text.lexicon import Lexicon
from halfstep.recipes.mmi.options import LETTERS, MmiOptions
from halfstep.runtime.errors import UsageError, changed_settings_error


def lexicon_file(options: MmiOptions) -> Path | None:
    """Give the file in ``--lexicon``, or else the corpus's. ``None`` means letters."""
    if not options.lexicon:
        return lexicons.find_lexicon(options.data)
    if options.lexicon == LETTERS:
        return None
    return Path(options.lexicon)


def updated_lexicon(stored: Lexicon, options: MmiOptions, is_resumed: bool) -> Lexicon:
    """Give a stored model's lexicon, with the words of this run's file if there is one.

    The phones stay the model's. A resumed run's words may change only with ``--accept-changes``.
    """
    if stored.entries and options.lexicon == LETTERS:
        raise UsageError(
            "The model has phones, not letters. Give --lexicon a file, or leave it out."
        )
    if not stored.entries and not options.lexicon:
        return stored  # a model of letters has no use for the corpus's lexicon
    path = lexicon_file(options)
    if path is None:
        return stored
    if is_resumed and not path.exists():
        return stored  # the run has its own copy

    lexicon = stored.with_entries(lexicons.read(path, stored.normaliser, options.encoding), path)
    if is_resumed and lexicon != stored and not options.accept_changes:
        raise changed_settings_error(f"the lexicon {path} is not the one that it trained with")
    return lexicon

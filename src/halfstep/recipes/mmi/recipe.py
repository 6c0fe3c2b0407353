"""The ``conformer-mmi`` recipe: from a corpus and its lexicon to a ``Recipe``."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from halfstep.data.corpus.records import Utterance
from halfstep.data.text import lexicon as lexicons
from halfstep.data.text.lexicon import Lexicon
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding import kneser_ney
from halfstep.decoding.beam import BeamSearch
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.precision.formats import FP32
from halfstep.recipes.common import corpora, normalising, searching
from halfstep.recipes.common.options import SearchOptions
from halfstep.recipes.conformer.backbone import GPU_DEFAULTS, Backbone, make_recipe, training_speeds
from halfstep.recipes.conformer.clips import UNPERTURBED
from halfstep.recipes.mmi import graphs
from halfstep.recipes.mmi.clips import Batch, Clips, collate
from halfstep.recipes.mmi.fixed_shapes import PaddedBatch, fixed_shapes
from halfstep.recipes.mmi.lexicon_choice import lexicon_file, updated_lexicon
from halfstep.recipes.mmi.options import LETTERS, MmiOptions
from halfstep.recipes.mmi.recogniser import Description, MmiConformer, MmiRecogniser
from halfstep.recipes.spec import RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

NAME = "conformer-mmi"
UNKNOWN_WORDS = "unknown_words.txt"

_CTC_WEIGHT = 0.1
_LM_ORDER = 3
_VALIDATION_SEARCH = SearchOptions(beam=16)


def loss(model: MmiConformer, batch: Batch | PaddedBatch) -> Loss:
    """Give the LF-MMI loss with a little of CTC's, summed, with the number of phones."""
    losses = model.forward_with_losses(batch, _CTC_WEIGHT).losses
    return Loss(losses.sum(), count=batch.label_count)


def build(options: MmiOptions) -> Recipe:
    """Make all that a run trains with: a new model, that of ``--from``, or the run's own."""
    folder, source = saved.starting_point(options, NAME)
    is_resumed = folder is not None and source is None
    corpus, dev = corpora.for_training(options)
    train, description = _training_clips(
        corpus.utterances, options, folder, is_resumed=is_resumed, speeds=training_speeds(options)
    )
    corpora.require_usable(train, corpus)

    recogniser = MmiRecogniser(description)
    valid = recogniser.clips(dev.utterances, options)
    files = corpora.report_left_out((corpus, dev), train, valid, options) | description.files()
    files[UNKNOWN_WORDS] = _list_unknown_words(train)

    # Validation needs words, and so a search with a language model of the training text.
    keeps_phones = (
        folder is not None and Description.read(folder).lexicon.phones == description.lexicon.phones
    )
    keeps_text_models = is_resumed and keeps_phones
    if folder and keeps_text_models:
        lm = folder / searching.OWN_LM
        recogniser.search = searching.make_search(recogniser, lm, _VALIDATION_SEARCH)
    else:
        sentences = (text.split() for text in train.texts_in_use)
        files[searching.OWN_LM] = "".join(kneser_ney.arpa(sentences, _LM_ORDER)).encode()
        recogniser.search = _search_with_unsaved_lm(recogniser, files[searching.OWN_LM])

    recipe = make_recipe(
        recogniser,
        options,
        source=source,
        train=train,
        valid=valid,
        collate=collate,
        loss=loss,
        fixed_shapes=fixed_shapes,
        files=files,
    )
    # This replaces the bigram that came with --from. A resumed run's is in its checkpoint.
    if not keeps_text_models:
        recogniser.model.bigram.copy_(graphs.bigram(train.texts_in_use, description.lexicon))
    return recipe


def check(utterances: Sequence[Utterance], options: MmiOptions) -> Clips:
    """Give the clips that a run would train on, with the problems of the rest."""
    folder, source = saved.starting_point(options, NAME)
    is_resumed = folder is not None and source is None
    clips, _ = _training_clips(
        utterances, options, folder, is_resumed=is_resumed, speeds=UNPERTURBED
    )
    return clips


def finish(options: MmiOptions) -> None:
    """Tune the search while the development set is at hand, so that the run can be moved."""
    assert options.out is not None
    recogniser = MmiRecogniser.load(options.out, options)
    with FP32.kernels(recogniser.model, torch.device(options.device or "cpu")):
        searching.attach_search(recogniser, options.out, SearchOptions(), options)


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss without its corpus."""
    recogniser = MmiRecogniser(Description.read(run))
    return ReplayParts(recogniser.model.to(device), loss)


def _training_clips(
    utterances: Sequence[Utterance],
    options: MmiOptions,
    folder: Path | None,
    *,
    is_resumed: bool,
    speeds: Sequence[float],
) -> tuple[Clips, Description]:
    """Give the clips that can be trained on, and the model for them: that in ``folder``, if any."""
    cache = corpora.cache(options)
    if folder:
        stored = Description.read(folder)
        backbone = stored.backbone
        normaliser = normalising.for_training(
            options, utterances, stored.lexicon.normaliser, is_resumed
        )
        lexicon = updated_lexicon(
            replace(stored.lexicon, normaliser=normaliser), options, is_resumed
        )
        clips = Clips(utterances, normaliser, cache, backbone.filterbank, speeds)
        if is_resumed and not options.start_from:  # so any new letters are those of changed data
            lexicon = lexicon.with_letters_of(clips.texts_in_use)
    else:
        backbone = Backbone.of_preset(options)
        start = Normaliser(case=normalising.case_of(utterances))
        normaliser = normalising.for_training(options, utterances, start, is_resumed)
        path = lexicon_file(options)
        entries = lexicons.read(path, normaliser, options.encoding) if path else None
        clips = Clips(utterances, normaliser, cache, backbone.filterbank, speeds)
        lexicon = Lexicon.of(entries, clips.texts_in_use, normaliser)
        origin = f"the {len(entries):,} words of {path}" if entries else "letters, with no lexicon"
        say(f"The {len(lexicon.phones)} phones come from {origin}.")

    clips.pronounce(lexicon)
    clips.leave_out_unalignable()
    clips.say_unknown_words(f"which are trained as noise (a run lists them in {UNKNOWN_WORDS})")
    if clips.unknown_word_counts().total() > clips.word_counts().total() / 2:
        raise UsageError(
            "The lexicon lacks most of the transcripts' words. Give --lexicon one for this "
            f"corpus, or --lexicon {LETTERS}."
        )
    return clips, Description(backbone, lexicon)


def _list_unknown_words(clips: Clips) -> bytes:
    lines = [f"{word}\t{count}\n" for word, count in clips.unknown_word_counts().most_common()]
    return "".join(lines).encode()


def _search_with_unsaved_lm(recogniser: MmiRecogniser, arpa: bytes) -> BeamSearch:
    """Make validation's search. KenLM reads only files, and the run's are written later."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        lm = Path(folder, searching.OWN_LM)
        lm.write_bytes(arpa)
        return searching.make_search(recogniser, lm, _VALIDATION_SEARCH)


SPEC = RecipeSpec(
    options=MmiOptions,
    build=build,
    loaded=MmiRecogniser,
    defaults=saved.with_preset,
    on_gpus=GPU_DEFAULTS,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    finish=finish,
    for_replay=for_replay,
)

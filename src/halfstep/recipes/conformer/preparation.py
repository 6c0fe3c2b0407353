"""From a corpus to clips and a recogniser, for the recipes whose classes are units of text."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from halfstep.data.corpus.records import Utterance
from halfstep.data.text.normaliser import Case, Normaliser
from halfstep.data.text.units import Units
from halfstep.recipes.common import corpora, normalising
from halfstep.recipes.common.from_scratch import preset_name
from halfstep.recipes.conformer.backbone import Backbone, training_speeds
from halfstep.recipes.conformer.clips import UNPERTURBED, Clips
from halfstep.recipes.conformer.options import ConformerOptions
from halfstep.recipes.conformer.presets import is_open_vocabulary, make_units
from halfstep.recipes.conformer.recogniser import ConformerRecogniser, Description
from halfstep.recipes.store.saved import StartingPoint
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_SAMPLED_TEXTS = 30_000


class Prepared(NamedTuple):
    """A run's recogniser and data."""

    recogniser: ConformerRecogniser
    train: Clips
    valid: Clips
    files: dict[str, bytes]
    """The entries of ``Recipe.files``."""


def prepare(
    options: ConformerOptions,
    start: StartingPoint,
    make_recogniser: Callable[[Description], ConformerRecogniser],
) -> Prepared:
    """Read the run's data, and make a recogniser whose units spell it."""
    stored = Description.read(start.folder) if start.folder else None
    corpus, dev = corpora.for_training(options, may_trust=True)
    train, description = _training_clips(
        corpus.utterances,
        options,
        stored,
        is_resumed=stored is not None and start.source is None,
        speeds=training_speeds(options),
    )
    corpora.require_usable(train, corpus)
    assert description is not None

    recogniser = make_recogniser(description)
    valid = recogniser.clips(dev.utterances, options)
    left_out = corpora.report_left_out((corpus, dev), train, valid, options)
    added = description.units.classes - stored.units.classes if stored else 0
    if added:
        say(f"The head grows by {added} unit(s), for characters that the model has not seen.")
    return Prepared(recogniser, train, valid, files=left_out | recogniser.description.files())


def checked_clips(
    utterances: Sequence[Utterance], options: ConformerOptions, start: StartingPoint
) -> Clips:
    """Give the clips that a run would train on, with the problems of the rest."""
    stored = Description.read(start.folder) if start.folder else None
    is_resumed = stored is not None and start.source is None
    clips, _ = _training_clips(
        utterances, options, stored, is_resumed=is_resumed, speeds=UNPERTURBED
    )
    return clips


def _training_clips(
    utterances: Sequence[Utterance],
    options: ConformerOptions,
    stored: Description | None,
    *,
    is_resumed: bool,
    speeds: Sequence[float],
) -> tuple[Clips, Description | None]:
    """Give the clips that can be trained on and, if any audio is usable, the model for them."""
    if stored:
        backbone = stored.backbone
        start = stored.normaliser
    else:
        backbone = Backbone.of_preset(options)
        start = Normaliser(case=normalising.case_of(utterances))
    normaliser = normalising.for_training(options, utterances, start, is_resumed)
    clips = Clips(utterances, normaliser, corpora.cache(options), backbone.filterbank, speeds)
    if not len(clips):
        return clips, None

    is_open = stored.has_open_vocabulary if stored else _has_open_vocabulary(clips, options)
    units = stored.units if stored else _new_units(clips, start.case, options.units)
    units = units.extended([clips.characters])
    clips.label(units.encode, units)
    clips.leave_out_unalignable()
    return clips, Description(backbone, units, normaliser, has_open_vocabulary=is_open)


def _new_units(clips: Clips, case: Case, units_flag: str | None) -> Units:
    def learn() -> dict[str, Any]:
        return make_units(_sampled_texts(clips), case, units_flag).to_json()

    return Units.from_json(clips.remembered("units", (case, units_flag), learn))


def _has_open_vocabulary(clips: Clips, options: ConformerOptions) -> bool:
    """Tell whether to train with the defaults for an open vocabulary, and say so if by a guess."""
    if preset_name(options) != "small":
        if options.vocabulary:
            raise UsageError("--vocabulary is for --preset small. Leave it out.")
        return False
    if options.vocabulary:
        return options.vocabulary == "open"
    is_open = clips.remembered("vocabulary", (), lambda: is_open_vocabulary(_sampled_texts(clips)))
    if is_open:
        say(
            "The vocabulary is taken for open, so augmentation is light. If it is a fixed set of "
            "words, give --vocabulary closed."
        )
    return is_open


def _sampled_texts(clips: Clips) -> list[str]:
    """Give all texts, or a sample if the run is not to wait for a scan either."""
    stride = len(clips) // _SAMPLED_TEXTS + 1 if clips.trusts_durations else 1
    return list(itertools.islice(clips.in_use(clips.texts), 0, None, stride))

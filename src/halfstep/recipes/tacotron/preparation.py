"""Preparing a Tacotron's training clips, and settling the parts of the model that they decide."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from halfstep.data.corpus.records import Utterance
from halfstep.data.features.mel_settings import PUBLISHED
from halfstep.data.text import pronouncing
from halfstep.data.text.symbols import Symbols
from halfstep.recipes.common import corpora, from_scratch, mels, reading_text
from halfstep.recipes.speaker_encoder.embedder import SpeakerEmbedder
from halfstep.recipes.store import saved
from halfstep.recipes.tacotron import speakers
from halfstep.recipes.tacotron.clips import Clips
from halfstep.recipes.tacotron.description import Description
from halfstep.recipes.tacotron.options import SynthesisOptions
from halfstep.recipes.tacotron.variant import Preset, Variant
from halfstep.runtime.system.console import say

_MAX_SYMBOLS_SHOWN = 60
_SLOW_SPEECH_PERCENTILE = 90
_SENTENCE_CHARACTERS_RANGE = (30, 200)


class Prepared(NamedTuple):
    """What a run's model is made from."""

    clips: Clips
    """The training clips, which carry the model's final description."""
    preset: Preset
    embedder: SpeakerEmbedder | None
    source: saved.SavedModel | None
    """The model in ``--from``, when the run is new."""


def prepare(
    variant: Variant, utterances: Sequence[Utterance], options: SynthesisOptions
) -> Prepared:
    """Prepare the clips of a run that is new, starts from another model, or is resumed."""
    folder, source = saved.starting_point(options, variant.name)
    embedder = speakers.load_embedder(folder, options)
    preset_name = from_scratch.preset_name(options)
    preset = variant.choose_preset(preset_name, speakers.embedding_size(embedder))
    if folder:
        description = Description.read(folder)
    else:
        mel_settings = mels.choose(options, default=PUBLISHED[preset.features])
        description = Description(preset.config, mel_settings, Symbols())

    is_resumed = folder is not None and source is None
    if is_resumed:
        clips = Clips(utterances, corpora.cache(options), description, embedder)
        # Changed data may need more symbols. All else stays as the run began with it.
        symbols = description.symbols.extended(clips.spellings[row] for row in clips.rows)
        clips.description = replace(description, symbols=symbols)
    else:
        symbols = symbols_for_new_run(description.symbols, utterances, options)
        description = replace(description, symbols=symbols)
        clips = Clips(utterances, corpora.cache(options), description, embedder)
        if len(clips):
            clips.description = _fitted_description(clips, is_fine_tuned=source is not None)
    return Prepared(clips=clips, preset=preset, embedder=embedder, source=source)


def symbols_for_new_run(
    start: Symbols, utterances: Sequence[Utterance], options: SynthesisOptions
) -> Symbols:
    """Give ``start`` the current rules, and apply the flags. Its table stays as it is."""
    if options.phonemes:
        start = replace(start, espeak=options.phonemes == "espeak", dictionary={})
    symbols = reading_text.settle(start, utterances, options)
    if not options.phonemes or symbols.espeak:
        return symbols
    path = Path(options.phonemes)
    dictionary = pronouncing.read_dictionary(path, symbols.normaliser, options.encoding)
    return replace(symbols, dictionary=dictionary)


def _fitted_description(clips: Clips, is_fine_tuned: bool) -> Description:
    """Give the clips' description with all their symbols, their pace and their longest text."""
    description = clips.description
    symbols = description.symbols.extended(clips.spellings[row] for row in clips.rows)
    added = symbols.table[len(description.symbols.table) :]
    if is_fine_tuned and added:
        say(f"The symbol table grows by {len(added)}: {' '.join(added[:_MAX_SYMBOLS_SHOWN])}")

    # The 1 is for the symbol that ends a text.
    paces = [clips.seconds_of(row) / (len(clips.spellings[row]) + 1) for row in clips.rows]
    longest_text = max(len(clips.texts[row]) for row in clips.rows)
    return replace(
        description,
        symbols=symbols,
        seconds_per_symbol=float(np.percentile(paces, _SLOW_SPEECH_PERCENTILE)),
        most_characters=int(np.clip(longest_text, *_SENTENCE_CHARACTERS_RANGE)),
    )

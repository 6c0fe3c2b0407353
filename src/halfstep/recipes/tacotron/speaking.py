"""Speaking freely: splitting a text into sentences, and generating the mels of one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from halfstep.data.audio import Floats
from halfstep.data.text.sentences import sentences
from halfstep.data.text.symbols import is_spoken
from halfstep.models.tacotron.synthesizer import Synthesizer
from halfstep.recipes.common import normalising, reading_text, synthesis
from halfstep.recipes.tacotron.description import Description
from halfstep.runtime.errors import UsageError


class Sentence(NamedTuple):
    """A part of a text that is spoken in one go."""

    text: str
    symbol_ids: list[int]


class Speech(NamedTuple):
    """What the decoder made of one sentence, with its own output fed back."""

    mels: Floats
    """``(frames, bands)``, on the scale of the mel settings."""
    attention: Floats
    """``(steps, symbols)``"""
    stopped: bool
    """Whether the decoder stopped by itself, and was not cut off."""


def split_text(text: str, description: Description) -> list[Sentence]:
    """Clean a text, and split it into the sentences that the model can speak.

    A blank line ends a sentence too, and one that is too long for the model is split further.
    """
    paragraphs = synthesis.paragraphs(text)
    symbols = description.symbols
    normalising.say_tags(symbols.normaliser, [symbols.without_phones(text)], "are not spoken")
    readings = [symbols.spell_numbers(paragraph) for paragraph in paragraphs]
    reading_text.warn_about_numbers(symbols, readings)
    cleaned: list[str] = []
    for reading in readings:
        cleaned += sentences(symbols.clean(reading.text), description.most_characters)
    spellings = symbols.spell(cleaned)

    missing = symbols.missing(spellings)
    synthesis.warn_about_missing(missing)

    speakable = []
    for sentence, spelling in zip(cleaned, spellings, strict=True):
        in_table = set(spelling).difference(missing)
        if any(is_spoken(symbol) for symbol in in_table):
            speakable.append(Sentence(sentence, symbols.encode(spelling)))
    if not speakable:
        raise UsageError("The text holds nothing that this model can speak.")
    return speakable


def generate(
    model: Synthesizer, description: Description, symbol_ids: Sequence[int], speaker: Floats | None
) -> Speech:
    """Generate one sentence, in the voice of a speaker embedding if the model takes one."""
    device = model.frames.weight.device
    max_seconds = 2 * description.seconds_per_symbol * len(symbol_ids) + 1
    max_frames = int(max_seconds * description.mels.frames_per_second)
    embedding = None if speaker is None else torch.from_numpy(speaker).to(device)
    output, stopped = model.speak(torch.tensor(symbol_ids, device=device), embedding, max_frames)
    return Speech(
        mels=description.from_model_scale(output.mels[0].cpu().numpy()),
        attention=output.attention[0].cpu().numpy(),
        stopped=stopped,
    )

"""A trained or imported VITS in use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from halfstep.checkpoint.codec import Tensors
from halfstep.data.audio import Floats
from halfstep.data.text.piper_symbols import PiperSymbols, Spelling
from halfstep.data.text.symbols import is_spoken
from halfstep.models.vits import TRAINING_ONLY, Vits
from halfstep.precision.formats import FP32
from halfstep.recipes.common import normalising, synthesis
from halfstep.recipes.common.reading_text import warn_about_numbers
from halfstep.recipes.common.synthesis import AdjustableSynthesizer, Delivery
from halfstep.recipes.store import saved
from halfstep.recipes.vits.description import Description
from halfstep.runtime import seeding
from halfstep.runtime.errors import UsageError, unknown_name_error
from halfstep.runtime.system.console import say, track

_MOST_SYMBOLS = 500
"""Of one pass. That is half a minute of speech, and attention's memory grows with its square."""
_PLACES_TO_SPLIT = (",;:", " ")


class VitsSynthesizer(AdjustableSynthesizer):
    """A VITS as the commands use it."""

    usual_format = "piper"
    model: Vits

    def __init__(self, description: Description) -> None:
        self.description = description
        self.model = description.make_model()
        self._speaker = 0
        self._speed = 1.0

    @classmethod
    def create(cls, folder: Path, options: Any) -> Self:
        """Make the model that the folder describes."""
        return cls(Description.read(folder))

    @classmethod
    def load(cls, path: Path, options: Any) -> Self:
        """Open a model. It may lack what only training uses, or hold its discriminators too."""
        stored = saved.read_model(path)
        synthesizer = cls.create(stored.folder, options)
        replace(stored, weights=synthesizer.own_weights(stored.weights)).load_into(
            synthesizer.model
        )
        synthesizer.model.to(options.device).eval()
        language = getattr(options, "language", None)
        if language:
            front_end = replace(synthesizer.description.front_end, language=language)
            synthesizer.description = replace(synthesizer.description, front_end=front_end)
        return synthesizer

    def own_weights(self, stored: Tensors) -> Tensors:
        """Give a state dict for the model, with the stored weights of all that speaking uses."""
        initial = self.model.state_dict()
        modules = tuple(f"{name}." for name, _ in self.model.named_children())
        unused = {name: own for name, own in initial.items() if name.startswith(TRAINING_ONLY)}
        return unused | {name: own for name, own in stored.items() if name.startswith(modules)}

    @property
    def sample_rate(self) -> int:
        """The rate of its speech."""
        return self.description.mels.sample_rate

    @property
    def language(self) -> str:
        """The code of the language that it reads."""
        return self.description.front_end.language

    def adjust(self, delivery: Delivery) -> None:
        """Speak in this way from now on."""
        self._speaker = self._speaker_number(delivery.speaker)
        self._speed = delivery.speed or 1.0
        if delivery.noise_scale is not None:
            self.description = replace(self.description, noise_scale=delivery.noise_scale)
        if delivery.duration_noise is not None:
            self.description = replace(self.description, duration_noise=delivery.duration_noise)

    def _speaker_number(self, name: str | None) -> int:
        """Find a speaker by name, or else by number. A name that is a number goes first."""
        speakers = self.description.speakers
        if name is None:
            if len(speakers) > 1:
                say(f"Speaking as {speakers[0]}, of {len(speakers)}. --speaker chooses another.")
            return 0
        if name in speakers:
            return speakers.index(name)
        if len(speakers) < 2:
            raise UsageError("This voice has one speaker. Leave out --speaker.")
        if name in map(str, range(len(speakers))):
            say(f"Speaking as {speakers[int(name)]}, who is speaker {name}.")
            return int(name)
        raise unknown_name_error("speaker", name, speakers)

    def speak(self, text: str, seed: int) -> tuple[Floats, int]:
        """Give the speech of a text, a sentence at a time, and its sample rate."""
        sentences = split_text(text, self.description.front_end)
        description = self.description
        parts = []
        for number, ids in enumerate(track(sentences, len(sentences), "Speaking")):
            samples = self.speak_ids(
                ids,
                self._speaker,
                noise_scale=description.noise_scale,
                length_scale=description.length_scale / self._speed,
                duration_noise=description.duration_noise,
                generator=torch.Generator().manual_seed(seeding.derive(seed, number)),
            )
            parts.append(samples)
        return np.concatenate(parts), self.sample_rate

    @torch.no_grad()
    def speak_ids(self, ids: Sequence[int], speaker: int, **scales: Any) -> Floats:
        """Give one sentence's samples. ``scales`` go to ``Vits.latents``, whose noise is off."""
        device = self.model.enc_p.emb.weight.device
        speakers = torch.tensor([speaker], device=device)
        inputs = torch.tensor([ids], device=device)
        lengths = torch.tensor([len(ids)], device=device)
        with FP32.kernels(self.model, device):
            latents = self.model.latents(inputs, lengths, speakers, **scales)
            [samples] = self.model.decode(latents, speakers)
        return samples.cpu().numpy()


def split_text(text: str, front_end: PiperSymbols) -> list[list[int]]:
    """Give the ids of each sentence that the voice can speak, and name the symbols that it lacks.

    A blank line ends a sentence too, and a very long one is split further.
    """
    paragraphs = synthesis.paragraphs(text)
    if not front_end.espeak:
        rules = front_end.rules
        normalising.say_tags(rules.normaliser, [text], "are not spoken")
        warn_about_numbers(rules, map(rules.spell_numbers, paragraphs))
    spellings = front_end.sentences([paragraph.strip() for paragraph in paragraphs])
    synthesis.warn_about_missing(front_end.missing(spellings))
    sentences = [
        front_end.encode(part)
        for spelling in spellings
        for part in _short_parts(spelling)
        if any(symbol in front_end.ids and is_spoken(symbol) for symbol in part)
    ]
    if not sentences:
        raise UsageError("The text holds nothing that this model can speak.")
    return sentences


def _short_parts(spelling: Spelling) -> Iterator[Spelling]:
    """Split after clauses, or else after words, or else anywhere."""
    start = 0
    while len(spelling) - start > _MOST_SYMBOLS:
        ends = range(start + _MOST_SYMBOLS, start + _MOST_SYMBOLS // 4, -1)
        places = (end for marks in _PLACES_TO_SPLIT for end in ends if spelling[end - 1] in marks)
        end = next(places, ends[0])
        yield spelling[start:end]
        start = end
    yield spelling[start:]

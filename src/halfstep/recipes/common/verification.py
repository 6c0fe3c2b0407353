"""``halfstep check --model``: a recogniser finds the transcripts that do not match their audio."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from halfstep.data.corpus.check import Checked, Verification
from halfstep.data.corpus.records import Problem
from halfstep.decoding.mismatches import judging
from halfstep.decoding.mismatches.causes import Row
from halfstep.decoding.mismatches.fits import Decoys
from halfstep.engine.options import RunOptions
from halfstep.precision import inference
from halfstep.precision.formats import Numerics
from halfstep.recipes import loading, registry
from halfstep.recipes.capabilities import Recogniser
from halfstep.recipes.common import normalising, recogniser_scores
from halfstep.recipes.common.recognition import ClipSet, TimedRecogniser
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import track

_MOST_DECOY_CLIPS = 2000
"""Making a clip, to get its labels, reads its features."""

_HARDLY_ANY_FITS = Problem(
    "the whole corpus",
    "hardly any transcript matches what the model hears. Either they belong to other audio, or the "
    "model does not know this language or this kind of speech",
)


@dataclass(frozen=True)
class Verifier:
    """A recogniser that judges transcripts."""

    recogniser: TimedRecogniser
    options: RunOptions
    numerics: Numerics

    @classmethod
    def open(cls, model: Path, flag_values: Mapping[str, Any]) -> Self:
        """Open a built-in recogniser, with the values of its recipe's flags by field name."""
        recipe = loading.recipe_of(model)
        if not registry.spec(recipe).offers(TimedRecogniser):
            takers = " or ".join(registry.offering(Recogniser))
            raise UsageError(f"{model} is a model of {recipe}. --model takes one of {takers}.")
        options = registry.options_for(recipe, flag_values)
        recogniser = loading.load_recogniser(model, options, recipe=recipe)
        assert isinstance(recogniser, TimedRecogniser)
        numerics = loading.numerics_for(model, recogniser.model, options.precision)
        return cls(recogniser, options, numerics)

    @torch.no_grad()
    def verify(self, checked: Checked) -> Checked:
        """Make problems of the usable utterances whose transcripts do not match."""
        recogniser = self.recogniser
        utterances = [utterance for utterance, _ in checked.usable]
        normaliser = normalising.for_scoring(self.options, utterances, recogniser.normaliser)
        recogniser.normaliser = normaliser
        clips = recogniser.clips(utterances, self.options)
        problems = checked.problems + clips.problems
        if not len(clips):
            return replace(checked, usable=[], problems=problems)

        job = partial(recogniser_scores.recognise_all, recogniser, clips, progress="Listening")
        rows = [
            Row(one.id, one.reference, one.hypothesis.text, one.speaker, one.language)
            for one in inference.run(job, recogniser.model, self.numerics)
        ]
        findings = judging.judge(rows, partial(self._listen_again, clips))

        problems += [Problem(rows[at].id, cause) for at, cause in sorted(findings.causes.items())]
        corpus_problem = _HARDLY_ANY_FITS if findings.hardly_any_fits else None
        kept = [row for index, row in enumerate(clips.rows) if index not in findings.causes]
        unjudged = [rows[index].id for index in findings.unjudged]
        return replace(
            checked,
            usable=[checked.usable[row] for row in kept],
            problems=problems,
            verification=Verification(findings.notes, unjudged, corpus_problem),
        )

    def _listen_again(self, clips: ClipSet, indices: Sequence[int]) -> dict[int, float]:
        job = partial(self._likelihood_fits, clips, indices)
        return inference.run(job, self.recogniser.model, self.numerics) if indices else {}

    @inference.casting_weights_once()
    def _likelihood_fits(self, clips: ClipSet, indices: Sequence[int]) -> dict[int, float]:
        """Give the fit of each of those clips that the model takes in one pass."""
        step = len(clips) // _MOST_DECOY_CLIPS + 1
        decoys = Decoys(clips[index].labels for index in range(0, len(clips), step))
        fits = {}
        for index in track(indices, len(indices), "Listening again"):
            if clips.seconds_of(clips.rows[index]) <= self.recogniser.window_seconds:
                clip = clips[index]
                fits[index] = self.recogniser.likelihood_fit(clip, decoys.like(clip.labels))
        return fits

"""Comparing what a consumer makes of an export with what halfstep makes of the model."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from halfstep.recipes.exporting.clips import Clips
from halfstep.recipes.exporting.format import Consumer, Output
from halfstep.runtime.errors import first_line
from halfstep.runtime.system.console import say, warn

_TOLERANCE = 0.02
"""For probabilities and for the parts of a unit vector. Features are rounded to fp16 on the way."""
_CHARACTERS_SHOWN = 200


@dataclass(frozen=True)
class Comparison:
    """How one consumer did."""

    outcome: Literal["same", "differs", "fails", "not tried"]
    summary: str
    """A sentence for the model card, without transcripts or paths."""


def compare(consumer: Consumer, clips: Clips) -> Comparison:
    """Run a consumer on the clips, if it is installed, and say how it did."""
    name = consumer.name
    if consumer.how_to_install:
        summary = f"The export was not tried in {name}, which is not installed."
        warn(f"{summary} {consumer.how_to_install}")
        return Comparison("not tried", summary)

    say(f"Trying the export in {name}.")
    expected = [consumer.reference(samples) for samples in clips.samples]
    try:
        outputs = consumer.run(clips.samples)
    except Exception as error:  # another program's, which may be of any kind
        if isinstance(error.__context__, KeyboardInterrupt):  # as in a compiled module's import
            raise KeyboardInterrupt from None
        warn(f"{name} fails on the export: {first_line(error)}.")
        return Comparison("fails", f"The export fails in {name}.")

    pairs = zip(expected, outputs, strict=True)
    differences = list(filter(None, (_difference(ours, theirs, name) for ours, theirs in pairs)))
    which = f"{len(expected)} {clips.unit}(s) {clips.origin}"
    if differences:
        summary = f"{name} DIFFERS from halfstep on {len(differences)} of {which}."
        warn(f"{summary} {consumer.known_difference}".rstrip())
        for difference in differences:
            warn(f"  {difference}")
        return Comparison("differs", summary)

    are_texts = isinstance(expected[0], str)
    summary = f"{name} gives halfstep's {'transcripts' if are_texts else 'outputs'} on {which}."
    if are_texts and not (clips.is_speech and any(str(text).strip() for text in expected)):
        summary += " That shows little, since no speech was recognised in them."
        warn(f"{summary} Give --compare-on some speech.")
    else:
        say(summary)
    return Comparison("same", summary)


def _difference(ours: Output, theirs: Output, name: str) -> str | None:
    """Describe how two outputs differ, if they do. White space does not count."""
    if isinstance(ours, str) or isinstance(theirs, str):
        our_text = " ".join(str(ours).split())
        their_text = " ".join(str(theirs).split())
        if our_text == their_text:
            return None
        shown = slice(_CHARACTERS_SHOWN)
        return f'halfstep has "{our_text[shown]}", and {name} has "{their_text[shown]}"'
    if ours.shape != theirs.shape:
        return f"halfstep's output has the shape {ours.shape}, and that of {name} {theirs.shape}"
    largest = np.abs(ours - theirs).max(initial=0)
    return None if largest <= _TOLERANCE else f"an output differs by {largest:.3g}"

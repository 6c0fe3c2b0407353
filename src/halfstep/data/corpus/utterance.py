"""What every layout's rows become."""

from dataclasses import dataclass, field

from halfstep.data.audio.source import Source


@dataclass(frozen=True, slots=True)
class Utterance:
    """A stretch of audio with its transcript."""

    id: str
    audio: Source
    text: str
    """As written in the corpus."""
    speaker: str | None = None
    split: str | None = None
    """As the corpus names it, such as ``test-other``."""
    language: str | None = None
    """As the corpus names it, such as ``en``, ``zh-CN``, ``ZH`` or ``English``."""
    task: str | None = None
    """As the corpus names it, such as ``transcribe`` or ``translate``."""
    listed_seconds: float | None = field(default=None, compare=False)
    """Its duration by a list that the audio is not held to, unless a run trusts that list."""
    corpus: int = field(default=0, compare=False, repr=False)
    """Its corpus's place among those that ``--mix`` gives weights to."""

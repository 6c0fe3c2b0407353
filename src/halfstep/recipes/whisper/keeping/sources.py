"""The speech that windows are made of: the user's clips, and what is replayed beside them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from halfstep.data.audio import Floats
from halfstep.data.batching.order import NONE
from halfstep.recipes.common import ordering
from halfstep.recipes.whisper.clips import Clips
from halfstep.recipes.whisper.input_format import InputFormat
from halfstep.recipes.whisper.keeping import sounds
from halfstep.recipes.whisper.keeping.joining import Segment
from halfstep.recipes.whisper.keeping.synthetic import Sentence
from halfstep.recipes.whisper.keeping.targets import TeacherShares

_NEIGHBOURS = 200
"""So many clips in a row of a shard are read at about the same time, and so may be joined."""


@dataclass(kw_only=True)
class Speech(ABC):
    """Clips with their texts, by index."""

    input_format: InputFormat
    texts: Sequence[str]
    prompts: Sequence[tuple[int, ...]]
    """Each ends with the token for no timestamps."""
    teacher_shares: TeacherShares

    @abstractmethod
    def name(self, index: int) -> str:
        """Name a clip, for messages."""

    @abstractmethod
    def samples(self, index: int) -> Floats:
        """Read a clip. This may draw from NumPy's generator."""

    @abstractmethod
    def segments(self) -> list[Segment]:
        """Describe all the clips, for planning."""

    def tokens(self, index: int) -> list[int]:
        """Give a text's tokens, without the end token."""
        text = self.texts[index]
        return self.input_format.encode(text)[:-1] if text else []


@dataclass(kw_only=True)
class Recorded(Speech):
    """The clips of a corpus."""

    clips: Clips
    texts_key: str = ""
    """Identifies the model that tokenizes the texts, and that has chosen their style."""

    def name(self, index: int) -> str:
        """Give the utterance's id."""
        return self.clips.utterances[self.clips.rows[index]].id

    def samples(self, index: int) -> Floats:
        """Read a clip. One of an indexed corpus may only now be found ``Unusable``."""
        return self.clips.example(index, None).samples

    def segments(self) -> list[Segment]:
        """Describe the clips. Parts of a recording, as ``align`` lists them, have their times."""
        sample_rate = self.input_format.extractor.sampling_rate
        recordings: dict[object, str] = {}
        corpora = ordering.corpus_numbers(self.clips.utterances)
        shards = ordering.shard_numbers(self.clips.utterances)
        token_counts = self._token_counts()
        segments = []
        for index, row in enumerate(self.clips.rows):
            segment = Segment(self.clips.frames(row), token_counts[index], self.prompts[index])
            group = [int(corpora[row])]
            if len(shards) and shards[row] != NONE:
                group += [int(shards[row]), row // _NEIGHBOURS]
            segment = segment._replace(group=tuple(group))
            source = self.clips.utterances[row].audio
            if source.is_part:
                # By number, so that the plan is the same when the corpus has moved.
                whole = (source.path, source.command, source.channel)
                recording = recordings.setdefault(whole, str(len(recordings)))
                start = round(source.start * sample_rate)
                segment = segment._replace(recording=recording, start=start)
            segments.append(segment)
        return segments

    def _token_counts(self) -> list[int]:
        """Count each text's tokens. That is most of planning's work, so an index keeps them."""

        def count() -> list[int]:
            return [len(self.tokens(index)) for index in range(len(self.texts))]

        return self.clips.remembered("window-tokens", self.texts_key, count)


@dataclass(kw_only=True)
class Synthetic(Speech):
    """Synthesised sentences."""

    sentences: Sequence[Sentence]

    def name(self, index: int) -> str:
        """Number the sentence."""
        return f"synthetic sentence {index + 1}"

    def samples(self, index: int) -> Floats:
        """Give it another level and background each time, as a recording would have."""
        return sounds.as_recorded(self.sentences[index].samples)

    def segments(self) -> list[Segment]:
        """Describe the sentences."""
        return [
            Segment(len(sentence.pcm), len(self.tokens(index)), self.prompts[index])
            for index, sentence in enumerate(self.sentences)
        ]

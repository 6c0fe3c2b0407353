"""Flags that several recipes take, to be mixed into their options. This imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from halfstep.engine.options import RunOptions
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import Flags, flag

PresetName = Literal["tiny", "small", "base"]

DEFAULT_RECOGNISER = Path("facebook/wav2vec2-base-960h")
"""For English. It aligns texts, and scores a synthesizer's speech."""

DEFAULT_BEAM = 100
DEFAULT_TRANSDUCER_BEAM = 10
MAX_BEAM = 10_000
_MAX_SEARCH_WEIGHT = 1e6


@dataclass(frozen=True, kw_only=True)
class PresetOptions(RunOptions):
    """For a model that is trained from scratch, in one of three sizes."""

    sources: ClassVar[str] = "a folder made by 'halfstep train' or 'import'"
    """What ``--from`` can be, for a message."""

    preset: PresetName | None = flag(
        None,
        help="The model's size: tiny is for tests, small for a laptop, and base is the published "
        "size. By default small, or on a GPU base if the corpus is large.",
        on_resume="fixed",
        set_by_source=True,
    )


@dataclass(frozen=True, kw_only=True)
class TextOptions(RunOptions):
    """For a model that is trained on transcripts."""

    language: str | None = flag(
        None,
        help="The transcripts' language, such as tr, which decides their case and how numbers are "
        "said. By default the list's column, or else guessed.",
        on_resume="fixed",
        also_for=("align", "check", "evaluate"),
    )
    no_normalise: bool = flag(
        False,
        help="Take transcripts as they are written, with their case, punctuation, tags and digits.",
        on_resume="fixed",
        also_for=("check", "evaluate"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.language == "":  # as a script's unset variable gives
            object.__setattr__(self, "language", None)

    @property
    def text_language(self) -> str | None:
        """The language that the flags give the transcripts."""
        return self.language


@dataclass(frozen=True, kw_only=True)
class LoraOptions(RunOptions):
    """For a pretrained model that can be fine-tuned with LoRA."""

    lora: bool = flag(
        False,
        help="Train low-rank adapters (LoRA), and leave the weights frozen.",
        on_resume="fixed",
    )
    lora_rank: int | None = flag(
        None,
        help="The adapters' rank, by default 16. It implies --lora.",
        on_resume="fixed",
        above=0,
        at_most=4096,
    )


@dataclass(frozen=True, kw_only=True)
class ForgettingOptions(RunOptions):
    """For a pretrained recogniser, whose run measures what fine-tuning makes it forget."""

    general: tuple[Path, ...] = flag(
        (),
        help="General speech with transcripts, which the model must go on recognising. Up to 10 "
        "minutes are scored, and none is trained on. By default synthetic English.",
        on_resume="fixed",
        metavar="DATA...",
        group="data",
    )
    general_columns: str | None = flag(
        None,
        help="As --columns, for the lists of --general.",
        on_resume="fixed",
        metavar="ROLE=COLUMN,...",
        group="data",
    )
    no_forgetting_check: bool = flag(
        False,
        help="Score only the validation data, and not what the starting model could do.",
        on_resume="guarded",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.general_columns and not self.general:
            raise UsageError("--general-columns describes --general, which is not given.")


@dataclass(frozen=True, kw_only=True)
class MelOptions(PresetOptions):
    """For a synthesizer or a vocoder, which has mel spectrogram settings."""

    features: str | None = flag(
        None,
        help="The mel settings: nvidia, fatchord, sv2tts, or a model to take them from.",
        on_resume="fixed",
        suggestions=("nvidia", "fatchord", "sv2tts"),
        set_by_source=True,
        also_for=("check", "import"),
    )
    sample_rate: int | None = flag(
        None,
        help="Change the mel settings' sample rate, in Hz.",
        on_resume="fixed",
        above=0,
        set_by_source=True,
        also_for=("import",),
    )
    hop: int | None = flag(
        None,
        help="Change the mel settings' hop length, in samples.",
        on_resume="fixed",
        above=0,
        set_by_source=True,
        also_for=("import",),
    )
    bands: int | None = flag(
        None,
        help="Change the mel settings' number of bands.",
        on_resume="fixed",
        above=0,
        set_by_source=True,
        also_for=("check",),
    )


@dataclass(frozen=True, kw_only=True)
class LanguageModelOptions(Flags):
    """The language models of a beam search."""

    lm: Path | None = flag(
        None,
        help="Decode by beam search with this ARPA or KenLM language model. A phone-based model "
        "has one of its own.",
        group="beam search",
    )
    rescore_lm: Path | None = flag(
        None,
        help="Rescore the search's hypotheses with this larger language model.",
        group="beam search",
    )


@dataclass(frozen=True, kw_only=True)
class SearchOptions(LanguageModelOptions):
    """How ``evaluate`` and ``transcribe`` decode with a CTC model or a transducer."""

    lexicon: Path | None = flag(
        None,
        help="For a phone-based model: other words and pronunciations than the run's.",
        group="beam search",
    )
    lm_weight: float | None = flag(
        None,
        help="The language model's weight. By default tuned on the development set, and saved.",
        at_least=0,
        at_most=_MAX_SEARCH_WEIGHT,
        group="beam search",
    )
    word_bonus: float | None = flag(
        None,
        help="Added to the score for each word. By default tuned too.",
        at_least=-_MAX_SEARCH_WEIGHT,
        at_most=_MAX_SEARCH_WEIGHT,
        group="beam search",
    )
    beam: int | None = flag(
        None,
        help=f"Hypotheses kept at each frame, by default {DEFAULT_BEAM}. A transducer takes it "
        "without --lm too, and is greedy without either.",
        group="beam search",
    )
    nbest: int | None = flag(
        None,
        help="transcribe prints this many hypotheses. evaluate adds their oracle WER.",
        group="beam search",
    )
    valid: tuple[Path, ...] = flag(
        (),
        help="Tune the search on this data instead of the run's development set.",
        metavar="DATA...",
        group="beam search",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for spelling, count in (("--beam", self.beam), ("--nbest", self.nbest)):
            if count is not None and not 1 <= count <= MAX_BEAM:
                raise UsageError(f"{spelling} must be from 1 to {MAX_BEAM:,}, not {count}.")

    def search_only(self) -> "SearchOptions":
        """Give these flags without the others that a subclass has."""
        return SearchOptions(
            **{name: getattr(self, name) for name in flags.declared(SearchOptions)}
        )

    def first_given(self) -> str | None:
        """Give the spelling of the first of these flags that is set, for an error message."""
        for name in flags.changed(self.search_only()):
            return flags.declared(SearchOptions)[name].spelling
        return None

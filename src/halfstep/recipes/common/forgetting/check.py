"""Adding general speech, and whatever else a recogniser could do, to a run's validation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from torch import nn

from halfstep.data.corpus.records import Utterance, say_problems, say_readings
from halfstep.data.text import languages, scripts
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding import scoring, spelling
from halfstep.precision import inference
from halfstep.recipes.common import corpora, recogniser_scores
from halfstep.recipes.common.forgetting import sources
from halfstep.recipes.common.forgetting.speech import Span, Speech
from halfstep.recipes.common.options import ForgettingOptions
from halfstep.recipes.common.recogniser_scores import Validation
from halfstep.recipes.common.recognition import ClipSet, TimedRecogniser
from halfstep.recipes.common.tasks import task_name, text_language
from halfstep.recipes.common.validation import map_over_processes
from halfstep.report.analysis import forgetting
from halfstep.runtime import distributed
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.console import say, warn

FOLDER = "general"
"""In a run's folder. It holds the speech, so that a resumed run scores the same, also offline."""

_GENERAL = "speech"
_LONG = "long"

_MAX_GENERAL_SECONDS = 600
_LONG_RECORDING_SECONDS = 90
_CLIPS_AT_ONCE = 8
_MIN_PARAMETERS = 5_000_000
"""A smaller model is one for tests, which has no general speech to lose."""


class ForgettingScorer(ABC):
    """Scores one kind of recogniser on what it could do before fine-tuning."""

    has_long_form = False
    """Whether the model reads long recordings by itself, which ``long_form_scores`` then tests."""

    def __init__(self, recogniser: TimedRecogniser) -> None:
        self.recogniser = recogniser

    @property
    @abstractmethod
    def could_write_english(self) -> bool:
        """Whether the starting model may have recognised English."""

    @property
    def task(self) -> str:
        """``transcribe``, or ``translate`` if the run's texts are English translations."""
        return "transcribe"

    def takes(self, utterance: Utterance) -> bool:
        """Tell whether a row is for the run's task."""
        return not utterance.task or task_name(utterance.task) == self.task

    def trains_on_english(self, valid: ClipSet) -> bool:
        """Tell whether the run teaches English, by the text's language or else by its letters."""
        language = self.recogniser.normaliser.language
        if language is None:
            return all(text.isascii() for text in valid.texts_in_use)
        return languages.code(language) == "en"

    @abstractmethod
    def transcribe(self, speech: Speech, spans: Sequence[Span]) -> list[str]:
        """Transcribe some clips of a recording, each by itself."""

    def style_scores(self, texts: Sequence[str]) -> dict[str, float]:
        """Score how the transcripts of general speech are written."""
        return {}

    def long_form_scores(self, speech: Speech) -> dict[str, float]:
        """Score the recording as a whole."""
        return {}


@dataclass(frozen=True)
class _Material:
    """The speech that a run is checked on."""

    general: Speech | None = None
    long: Speech | None = None


def validation_with_check(
    scorer: ForgettingScorer,
    valid: ClipSet,
    options: ForgettingOptions,
    *,
    is_resumed: bool,
    is_narrow: bool,
) -> Validation:
    """Make the validation of a recogniser, which also scores what the starting model could do.

    With ``is_narrow``, those scores are reported, and do not count in the choice of the best model.
    """
    validation = recogniser_scores.validation(scorer.recogniser, valid)
    if options.no_forgetting_check or validation.evaluate is None:
        if options.general and not is_resumed:
            cause = "there is no validation set to score it with. Give --valid some data"
            if options.no_forgetting_check:
                cause = "--no-forgetting-check is given"
            warn(f"--general is not used, since {cause}.")
        return validation
    parameters = sum(parameter.numel() for parameter in scorer.recogniser.model.parameters())
    if parameters < _MIN_PARAMETERS and not options.general:
        return validation

    check = _Check(validation, scorer, valid, options, is_resumed)
    protected = list(forgetting.MEASURES)
    if not options.general and not scorer.trains_on_english(valid):
        # Whoever teaches a model another language would not give that up for English.
        protected = [key for key in protected if key not in forgetting.OF_GENERAL_SPEECH]
    return replace(validation, evaluate=check.evaluate, protected=() if is_narrow else protected)


def error_rate(pairs: Sequence[tuple[str, str]], spoken: Sequence[str | None]) -> float:
    """Give the WER of (reference, hypothesis) pairs, without differences that are only spelling.

    Each character of a script without spaces counts as a word.
    """
    respelled = []
    for (reference, hypothesis), language in zip(pairs, spoken, strict=True):
        normalise = Normaliser(language=language).for_scoring
        respelled.append(spelling.respell(normalise(reference), normalise(hypothesis), language))
    by_characters = scripts.is_mostly_unspaced(reference for reference, _ in respelled)
    return scoring.error_rates(scoring.count_errors(respelled, by_characters))["wer"]


class _Check:
    """Scores the recogniser, which holds the model in training. All processes must take part."""

    def __init__(
        self,
        validation: Validation,
        scorer: ForgettingScorer,
        valid: ClipSet,
        options: ForgettingOptions,
        is_resumed: bool,
    ) -> None:
        self._validation = validation
        self._scorer = scorer
        self._valid = valid
        self._out = options.out
        self._is_resumed = is_resumed
        self._sample_rate = scorer.recogniser.sample_rate
        self._users_speech = None
        if options.general and not is_resumed:  # now, so that bad data is refused at once
            self._users_speech = _read_general(options, scorer, valid)

    def evaluate(self, model: nn.Module) -> Mapping[str, float]:
        """Give the run's validation scores, followed by those of the check."""
        assert self._validation.evaluate is not None
        scores = dict(self._validation.evaluate(model))
        material = self._material
        with inference.casting_weights_once():
            if material.general:
                scores |= self._general_scores(material.general)
            if material.long:
                [long_form] = map_over_processes(self._long_form_scores, [[material.long]])
                scores |= long_form
        return scores

    def _general_scores(self, speech: Speech) -> dict[str, float]:
        spans = sorted(speech.spans, key=lambda span: span.end - span.start)
        starts = range(0, len(spans), _CLIPS_AT_ONCE)
        batches = [spans[start : start + _CLIPS_AT_ONCE] for start in starts]
        texts = []
        for part in map_over_processes(partial(self._scorer.transcribe, speech), batches):
            texts += part

        own_language = self._scorer.recogniser.normaliser.language
        pairs = [(span.text, text) for span, text in zip(spans, texts, strict=True)]
        task = "transcribe" if speech.is_built_in else self._scorer.task
        written_in = [text_language(span.language or own_language, task) for span in spans]
        wer = error_rate(pairs, written_in)
        return {forgetting.GENERAL_WER: wer, **self._scorer.style_scores(texts)}

    def _long_form_scores(self, batch: Sequence[Speech]) -> dict[str, float]:
        [speech] = batch
        return self._scorer.long_form_scores(speech)

    @cached_property
    def _material(self) -> _Material:
        """Made at the first validation, since commands that only take steps have no use for it."""
        assert self._out is not None
        folder = self._out / FOLDER
        world = distributed.current()
        material = None
        with world.main_process_first():  # COLLECTIVE. A download may take long.
            if world.is_main:
                material = _stored(folder) if self._is_resumed else self._make_and_store(folder)
        return world.all_gather(material)[0] or _Material()  # COLLECTIVE

    def _make_and_store(self, folder: Path) -> _Material:
        general = self._users_speech or self._built_in_speech()
        long = self._long_recording(general) if self._scorer.has_long_form else None
        try:
            for name, speech in ((_GENERAL, general), (_LONG, long)):
                (folder / name).with_suffix(".json").unlink(missing_ok=True)
                if speech:
                    speech.write(folder / name)
        except OSError as error:
            raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
        return _Material(general, long)

    def _built_in_speech(self) -> Speech | None:
        if not self._scorer.could_write_english:
            say("The model has no English, so general speech is scored only if --general gives it.")
            return None
        try:
            speech = sources.built_in(self._sample_rate)
        except Exception as error:  # the hub, its HTTP client and onnxruntime have their own kinds
            warn(
                "General speech is not scored, since the voices that speak the built-in sentences "
                f"are not available ({first_line(error)}). Give --general some recordings."
            )
            return None
        say(
            f"General speech is scored on {speech.seconds / 60:.0f} min of English in synthetic "
            "voices. --general gives your own, and --no-forgetting-check turns that off."
        )
        return speech

    def _long_recording(self, general: Speech | None) -> Speech | None:
        """Take the general speech, unless that is missing or not in the run's language."""
        if general and (not general.is_built_in or self._scorer.trains_on_english(self._valid)):
            return general.opening(_LONG_RECORDING_SECONDS)
        in_use = (self._valid.utterances[row] for row in self._valid.rows)
        utterances = list(filter(self._scorer.takes, in_use))
        speech, _ = sources.of_utterances(utterances, self._sample_rate, _LONG_RECORDING_SECONDS)
        say("The long recording that is scored is joined from validation clips.")
        return speech.opening(_LONG_RECORDING_SECONDS) if speech else None


def _stored(folder: Path) -> _Material:
    """Read a run's speech. One that began without the check has none, nor scores to compare."""
    return _Material(general=Speech.read(folder / _GENERAL), long=Speech.read(folder / _LONG))


def _read_general(options: ForgettingOptions, scorer: ForgettingScorer, valid: ClipSet) -> Speech:
    # --columns describes the training list, and this one is seldom laid out like it.
    reader = corpora.reader(replace(options, columns=options.general_columns))
    corpus = reader.split(options.general, "dev", "test", or_all=True)
    say_readings(corpus.readings)
    utterances = list(filter(scorer.takes, corpus.utterances))
    if corpus.utterances and not utterances:
        raise UsageError(
            f"The run is to {scorer.task}, and every row of --general has another task. Give "
            f"--general speech to {scorer.task}."
        )
    sample_rate = scorer.recogniser.sample_rate
    speech, problems = sources.of_utterances(utterances, sample_rate, _MAX_GENERAL_SECONDS)
    say_problems(corpus.problems + problems, "'halfstep check' lists them all.")
    if speech is None:
        raise UsageError("No utterance of --general is usable. Fix the problems named above.")
    say(
        f"General speech is scored on {len(speech.spans):,} of the {len(corpus.utterances):,} "
        f"utterances of --general ({speech.seconds / 60:.1f} min; the limit is "
        f"{_MAX_GENERAL_SECONDS // 60})."
    )
    if not all(span.language for span in speech.spans) and not scorer.trains_on_english(valid):
        say("--general is taken to be in the run's language. If not, give it a language column.")
    return speech

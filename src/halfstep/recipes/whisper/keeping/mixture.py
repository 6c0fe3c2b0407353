"""Putting a run's examples together: its data, replayed speech and non-speech."""

import hashlib
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from halfstep.data.batching.loader import Examples
from halfstep.data.batching.plan import Indices, MicroBatcher
from halfstep.data.batching.unusable import Unusable
from halfstep.data.corpus.columns import values_of
from halfstep.data.corpus.records import Utterance, say_readings
from halfstep.data.features import batch_waveform
from halfstep.data.text import languages
from halfstep.data.text.normaliser import Normaliser
from halfstep.models.whisper import Whisper
from halfstep.ops.multi_head import without_cudnn
from halfstep.recipes.common import corpora, normalising, ordering, validation
from halfstep.recipes.common.tasks import normaliser_for
from halfstep.recipes.whisper.clips import Clips
from halfstep.recipes.whisper.keeping import joining, store, synthetic
from halfstep.recipes.whisper.keeping.sources import Recorded, Speech, Synthetic
from halfstep.recipes.whisper.keeping.store import TeacherFolder
from halfstep.recipes.whisper.keeping.styling import Habits, Lacks, Styler, Unstyled
from halfstep.recipes.whisper.keeping.targets import TeacherShares
from halfstep.recipes.whisper.keeping.windows import Slot, Windows, collate
from halfstep.recipes.whisper.languages import ListedLanguages, ListedTasks
from halfstep.recipes.whisper.options import WhisperOptions
from halfstep.recipes.whisper.prompt import MAX_PROMPT_TOKENS
from halfstep.recipes.whisper.recogniser import WhisperRecogniser
from halfstep.runtime import seeding
from halfstep.runtime.system.console import say, track, warn

# Both are shares of the training data's length, and come on top of it.
_REPLAY_SHARE = 0.4
_NON_SPEECH_SHARE = 0.06

_SINGLE_SHARE_OF_DATA = 0.75
_SINGLE_SHARE_OF_REPLAY = 0.35

_TEACHER_SHARES_OF_DATA = TeacherShares(words=0.0, times=0.0, language=0.0)
_TEACHER_SHARES_WITHOUT_REPLAY = TeacherShares(words=0.0, times=0.5, language=0.5)
_TEACHER_SHARES_OF_REPLAY = TeacherShares(words=0.5, times=0.5, language=0.5)
_TEACHER_SHARES_OF_SYNTHETIC = TeacherShares(words=0.7, times=1.0, language=1.0)
"""The teacher itself now and then ends a window early, which the true text does not."""

_STYLING_BATCH_SECONDS = 60.0
_STYLING_NEIGHBOURS = 2000
_LONG_STYLING_HOURS = 20

_FULL_NON_SPEECH_EVERY = 6
_SHORT_NON_SPEECH = (0.02, 0.2)
"""Shares of the window."""


@dataclass(frozen=True)
class Mixture:
    """Makes the examples of a run. ``folder`` gets what a resume will need to make the same."""

    recogniser: WhisperRecogniser
    teacher: Whisper
    folder: TeacherFolder
    options: WhisperOptions
    is_resumed: bool

    def examples(self, train: Clips, epochs: int) -> Examples:
        """Give an epoch's examples. ``epochs`` tells how much speech is worth synthesising."""
        input_format = self.recogniser.input_format
        rng = np.random.default_rng(seeding.derive(self.options.seed or 0, "windows"))
        own = self._recorded(train, train.prompts(self.recogniser.training_prompt()), store.TEXTS)
        own_windows = self._plan(own, _SINGLE_SHARE_OF_DATA, rng)
        own_slots = [Slot(window.length, own, [window]) for window in own_windows]
        if len(ordering.shard_numbers(train.utterances)):
            own_slots.sort(key=lambda slot: slot.windows[0].clips[0])  # as their shards have them
        own_samples = sum(slot.length for slot in own_slots)
        sample_rate = input_format.extractor.sampling_rate

        if self.options.replay:
            replayed: Speech | None = self._users_replay()
        else:
            replayed = self._synthetic(own, _REPLAY_SHARE * epochs * own_samples / sample_rate)
        replay_slots = []
        if replayed:
            pool = self._plan(replayed, _SINGLE_SHARE_OF_REPLAY, rng)
            replay_slots = _share_of(replayed, pool, _REPLAY_SHARE * own_samples)
        own.teacher_shares = _TEACHER_SHARES_OF_DATA if replayed else _TEACHER_SHARES_WITHOUT_REPLAY
        if train.language_tokens:  # which the model is to tell apart
            own.teacher_shares = own.teacher_shares._replace(language=0.0)
        non_speech_slots = self._non_speech(_NON_SPEECH_SHARE * own_samples, rng)

        def minutes(slots: list[Slot]) -> str:
            return f"{sum(slot.length for slot in slots) / sample_rate / 60:.1f} min"

        say(
            f"To keep what the model could do, the {len(train):,} clips make {len(own_slots):,} "
            f"windows, and an epoch adds {minutes(replay_slots)} of general speech and "
            f"{minutes(non_speech_slots)} of non-speech. --narrow trains on the clips alone."
        )
        on_device = batch_waveform.suits(self.options.device)
        windows = Windows(
            slots=own_slots + replay_slots + non_speech_slots,
            own=own,
            language_tokens=list(self.recogniser.prompt.language_tokens.values()),
            input_format=input_format,
            augments=not self.options.no_augment,
            augments_on_device=on_device,
        )
        identity = [train.identity, own.prompts]
        if isinstance(replayed, Recorded):
            identity += [replayed.clips.identity, replayed.prompts]
        collate_windows = partial(collate, input_format=input_format, on_device=on_device)
        return Examples(windows, windows.seconds, collate_windows, _digest(identity))

    def style_labels(self, valid: Clips) -> None:
        """Have validation's loss expect case and punctuation, or keeping them would raise it."""
        prompts = valid.prompts(self.recogniser.training_prompt())
        texts = self._recorded(valid, prompts, store.VALIDATION_TEXTS).texts
        valid.label_texts = dict(zip(valid.rows, texts, strict=True))

    def _plan(
        self, speech: Speech, single_share: float, rng: np.random.Generator
    ) -> list[joining.Window]:
        input_format = speech.input_format
        most_tokens = input_format.max_tokens - MAX_PROMPT_TOKENS
        most_samples = input_format.extractor.n_samples
        return joining.plan(speech.segments(), most_samples, most_tokens, single_share, rng)

    def _recorded(self, clips: Clips, prompts: list[tuple[int, ...]], file: str) -> Recorded:
        """Give clips with their texts, in case and punctuation. The run keeps those in ``file``."""
        speech = Recorded(
            clips=clips,
            input_format=clips.input_format,
            texts=clips.texts_in_use,
            prompts=prompts,
            teacher_shares=_TEACHER_SHARES_OF_REPLAY,
            texts_key=self.folder.digests[store.WEIGHTS],
        )
        lacks = Lacks.of(speech.texts)
        if not any(lacks) or not self.recogniser.normaliser.is_on:
            return speech

        seconds = np.asarray(clips.seconds).tolist()
        key = _digest([self.folder.digests[store.WEIGHTS], clips.identity, seconds, prompts])
        content = self.folder.read(file)
        if content is None or json.loads(content)["key"] != key:
            content = store.read_cached(key)
            if content is None:
                _say_styling(clips, lacks)
                content = json.dumps({"key": key, "texts": self._styled(speech, lacks)}).encode()
                store.write_cached(key, content)
            self.folder.add(file, content)
        speech.texts = json.loads(content)["texts"]
        speech.texts_key = self.folder.digests[file]
        if file == store.TEXTS:
            example = max(speech.texts[:20], key=len)[:80]
            say(
                f"The transcripts lack {lacks}, so they get the starting model's (as in "
                f'"{example}"). --no-normalise learns them as written.'
            )
        return speech

    def _styled(self, speech: Recorded, lacks: Lacks) -> list[str]:
        clips = speech.clips
        utterances = [clips.utterances[row] for row in clips.rows]
        uppers = [
            normaliser_for(clips.normaliser, utterance.language, utterance.task).upper
            for utterance in utterances
        ]
        styler = Styler(self.teacher, speech.input_format, lacks)
        texts = list(speech.texts)
        batches = _styling_batches(clips, self.teacher)
        with seeding.preserved(), without_cudnn():
            seeding.reseed(0)  # of the silence's sample, since runs of any seed share the cache
            for indices in track(batches, len(batches), f"Choosing {lacks}"):
                batch = {}
                for index in indices.tolist():
                    with suppress(Unusable):  # which is named when training comes to it
                        batch[index] = Unstyled(
                            samples=speech.samples(index),
                            text=texts[index],
                            prompt=speech.prompts[index],
                            upper=uppers[index],
                        )
                styled = styler.styled(list(batch.values())) if batch else []
                for index, text in zip(batch, styled, strict=True):
                    texts[index] = text

        habits = Habits.of(texts, lacks)
        for index, utterance in enumerate(utterances):
            if not utterance.audio.is_part:  # which may begin or end within a sentence
                text = habits.applied_to(texts[index], uppers[index])
                if speech.input_format.holds(text):
                    texts[index] = text
        return texts

    def _users_replay(self) -> Recorded:
        """Read ``--replay``. Its rows have their own languages and tasks, whatever the flags."""
        recogniser = self.recogniser
        options = self.options
        corpus, _ = corpora.reader(options).training(options.replay)
        say_readings(corpus.readings)
        normaliser = _in_own_language(recogniser.normaliser, corpus.utterances)
        clips = recogniser.training_clips(corpus.utterances, options, normaliser)
        corpora.report_unusable(clips, corpus, "replay")
        recogniser.allow_tokens_of(clips)

        prompt = recogniser.prompt
        codes = [prompt.code_of(language) for language in clips.languages]
        fallback = None
        if prompt.language_tokens and None in codes:
            unlisted = [index for index, code in enumerate(codes) if code is None]
            fallback = self._language_of_replay(clips, unlisted)
            say(f"--replay sounds like '{fallback}'. If not, give its list a language column.")
            ListedLanguages.of(clips.languages, prompt).warn_of_the_rest(
                f"they are replayed as '{fallback}'"
            )
        tasks = ListedTasks.of(clips.tasks, prompt).names
        prompts = [
            tuple(prompt.tokens(code or fallback, tasks.get(task, "transcribe")))
            for code, task in zip(codes, clips.tasks, strict=True)
        ]
        return self._recorded(clips, prompts, store.REPLAY_TEXTS)

    def _language_of_replay(self, clips: Clips, indices: list[int]) -> str:
        """Detect the language of these clips, unless the run has stored it."""
        key = _digest([clips.identity, np.asarray(clips.seconds).tolist(), indices])
        content = self.folder.read(store.REPLAY_LANGUAGE)
        if content is None or json.loads(content)["key"] != key:
            language = self.recogniser.language_of_clips(clips, indices)
            content = json.dumps({"key": key, "language": language}).encode()
            self.folder.add(store.REPLAY_LANGUAGE, content)
        return str(json.loads(content)["language"])

    def _synthetic(self, own: Speech, seconds: float) -> Synthetic | None:
        """Give synthetic English, if English is what the run is to write down."""
        prompt = self.recogniser.prompt
        input_format = own.input_format
        english = None
        if prompt.code_of("en"):
            english = tuple(prompt.tokens("en", "transcribe"))
        if english is None or (english not in own.prompts and not self.is_resumed):
            say(
                "halfstep has general speech in English only, so none is replayed, and the model "
                "will forget more. Give some with --replay."
            )
            return None
        content = self.folder.read(store.SPEECH)
        if not self.is_resumed:
            content = synthetic.speech_file(seconds, input_format.extractor.sampling_rate)
            if content:
                self.folder.add(store.SPEECH, content)
        sentences = []
        for sentence in synthetic.sentences_of(content) if content else ():
            fits_the_window = len(sentence.pcm) <= input_format.extractor.n_samples
            if fits_the_window and input_format.holds(sentence.text):
                sentences.append(sentence)
        if not sentences:
            return None
        return Synthetic(
            sentences=sentences,
            input_format=input_format,
            texts=[sentence.text for sentence in sentences],
            prompts=[english] * len(sentences),
            teacher_shares=_TEACHER_SHARES_OF_SYNTHETIC,
        )

    def _non_speech(self, samples: float, rng: np.random.Generator) -> list[Slot]:
        """Give slots of about this many samples in all. Most are short, since that is cheaper."""
        window = self.recogniser.input_format.extractor.n_samples
        slots: list[Slot] = []
        while samples > 0:
            is_full = len(slots) % _FULL_NON_SPEECH_EVERY == 1 and samples > window / 2
            length = window if is_full else int(rng.uniform(*_SHORT_NON_SPEECH) * window)
            slots.append(Slot(length))
            samples -= length
        return slots


def _in_own_language(normaliser: Normaliser, utterances: Sequence[Utterance]) -> Normaliser:
    """Give the run's normaliser for other data. Turkish rules would lower English "I" wrongly."""
    language = normalising.listed_language(utterances)
    language = language or languages.guess(values_of(utterances, "text"))
    return replace(normaliser, language=language, overrides_rows=False)


def _say_styling(clips: Clips, lacks: Lacks) -> None:
    say(f"The starting model is choosing the {lacks} of {len(clips):,} transcript(s).")
    hours = clips.total_seconds / 3600
    if hours > _LONG_STYLING_HOURS:
        warn(
            f"That reads all {hours:,.0f} h once, on one device, before the first step. To start "
            f"at once, give transcripts with {lacks}, or --no-normalise or --narrow."
        )


def _styling_batches(clips: Clips, teacher: Whisper) -> list[Indices]:
    """Batch clips of similar lengths, from among neighbours, so that shards are read in order."""
    seconds = np.maximum(clips.seconds, 1.0)
    batcher = MicroBatcher(_STYLING_BATCH_SECONDS * validation.batch_factor(teacher))
    stretches = np.array_split(np.arange(len(clips)), math.ceil(len(clips) / _STYLING_NEIGHBOURS))
    return [batch for stretch in stretches for batch in batcher(stretch, seconds)]


def _share_of(speech: Speech, windows: list[joining.Window], samples: float) -> list[Slot]:
    """Give slots of about this many samples in all, which draw from all the windows in turn."""
    windows = sorted(windows, key=lambda window: window.length)
    mean_length = sum(window.length for window in windows) / len(windows)
    count = math.ceil(samples / mean_length)
    slots = []
    for number in range(count):
        first = number * len(windows) // count
        similar = windows[first : max((number + 1) * len(windows) // count, first + 1)]
        slots.append(Slot(similar[-1].length, speech, similar))
    return slots


def _digest(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

"""A Whisper model with its tokenizer and prompt, from a run, a folder or the hub."""

import importlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.data.audio import Floats
from halfstep.data.batching.unusable import Unusable
from halfstep.data.corpus.records import Utterance
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.mismatches import fits
from halfstep.decoding.words import Word, text_of
from halfstep.engine.options import RunOptions
from halfstep.models.whisper import Whisper
from halfstep.ops.multi_head import without_cudnn
from halfstep.recipes.common import corpora, hugging_face, validation
from halfstep.recipes.common.phrases import Phrase, phrases
from halfstep.recipes.common.pretrained import Origin, PretrainedRecogniser
from halfstep.recipes.common.recognition import Transcript, in_recording_time, token_limit
from halfstep.recipes.store import description
from halfstep.recipes.whisper import alignment, languages
from halfstep.recipes.whisper.clips import Clip, Clips
from halfstep.recipes.whisper.input_format import load_input_format
from halfstep.recipes.whisper.options import WhisperOptions
from halfstep.recipes.whisper.prompt import (
    MAX_PROMPT_TOKENS,
    Prompt,
)
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say, warn

NAME = "whisper"

_WINDOWS_AT_ONCE = 8
_PHRASES_FOR_DETECTION = 5
_CLIPS_FOR_DETECTION = 12


class WhisperRecogniser(PretrainedRecogniser):
    """Whisper. It trains with halfstep's forward pass, and decodes with transformers'."""

    recipe_name = NAME
    family = "Whisper"
    usual_format = "ctranslate2"
    auto_class = "AutoModelForSpeechSeq2Seq"
    lora_targets = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")
    model: Whisper

    def __init__(self, origin: Origin, options: WhisperOptions) -> None:
        super().__init__(origin, options)
        self.require_weights(origin, optional=("proj_out.weight",))  # it is the token embedding
        self.sinks: list[int] = []
        """The positions of the window's silence that training always computes."""
        if origin.run and origin.is_resumed:
            self.sinks = description.read(origin.run, lambda fields: fields["sinks"])

        self.input_format = load_input_format(origin.name)
        self.extractor = self.input_format.extractor
        self.tokenizer = self.input_format.tokenizer
        self.sample_rate = self.extractor.sampling_rate
        self.window_seconds = self.extractor.chunk_length
        self.prompt = Prompt(self.hf_model, self.tokenizer)
        self.prompt.choose(options.language, options.task)
        self._keeps_empty = options.keep_empty
        self.teacher_digests: dict[str, str] = {}
        """Those of the files in the run's ``teacher`` folder. A narrow run has none."""
        self.languages: list[str] = []
        """Those of a model that was trained on several, the commonest first."""
        if origin.run:
            stored = description.read(origin.run, dict)
            self.languages = stored.get("languages", [])
            if origin.is_resumed:
                self.teacher_digests = stored.get("teacher", {})
            if not stored.get("writes_its_texts") and not origin.is_resumed:
                # An earlier release left its texts' tokens forbidden, and kept no list of them.
                self._allow(range(self.tokenizer.eos_token_id))

        # A vocabulary without this token is not from OpenAI, and may be for sounds of any kind.
        is_for_speech = self.input_format.no_speech_token is not None
        self._wants_voices_only = is_for_speech and not options.no_vad

    def trainable_model(self) -> nn.Module:
        """Freeze the encoder's position embeddings, which are fixed sinusoids."""
        self.hf_model.model.encoder.embed_positions.requires_grad_(False)
        return Whisper(self.hf_model, self.sinks)

    def files(self) -> dict[str, bytes]:
        """Give all of the model but its weights, as entries of ``Recipe.files``."""
        hf_files = hugging_face.run_files(
            self.hf_model.config, self.hf_model.generation_config, self.extractor, self.tokenizer
        )
        return hf_files | description.file(
            lora_rank=self.lora_rank,
            sinks=self.sinks,
            text=self.normaliser.to_json(),
            languages=self.languages,
            writes_its_texts=True,
            teacher=self.teacher_digests,
        )

    def processor(self) -> Any:
        """Make the processor that is exported with the model."""
        return hugging_face.import_transformers().WhisperProcessor(self.extractor, self.tokenizer)

    def training_prompt(self) -> list[int]:
        """Give the prompt's tokens. Among several languages, a batch has its rows' own."""
        return self.prompt.tokens(self.prompt.language or self.languages[0])

    def allow_tokens_of(self, clips: Clips) -> None:
        """Let decoding write their texts. OpenAI's models forbid quotes, brackets and more."""
        if self.hf_model.generation_config.suppress_tokens:
            self._allow(set(clips.used_tokens()))

    def allow_no_text(self) -> None:
        """Let decoding end before it has written anything."""
        config = self.hf_model.generation_config
        end = self.tokenizer.eos_token_id
        suppressed = config.begin_suppress_tokens or ()
        config.begin_suppress_tokens = [token for token in suppressed if token != end]

    def training_clips(
        self, utterances: Sequence[Utterance], options: RunOptions, normaliser: Normaliser
    ) -> Clips:
        """Make clips, and leave out those that are too long to train on."""
        cache = corpora.cache(options)
        clips = Clips(utterances, cache, self.input_format, normaliser, self._keeps_empty)
        clips.leave_out_too_long()
        return clips

    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        """Make clips to score, including those that are too long to train on."""
        cache = corpora.cache(options)
        clips = Clips(utterances, cache, self.input_format, self.normaliser, self._keeps_empty)
        languages.choose_for_scoring(self.prompt, clips)
        return clips

    @torch.no_grad()
    @without_cudnn()
    def encode(self, clips: Sequence[Floats]) -> Tensor:
        """Run the encoder on whole windows, and give ``(batch, positions, width)``."""
        log_mel = self.input_format.log_mel
        mels = np.stack([log_mel.of_clip(samples, log_mel.window_frames) for samples in clips])
        encoded: Tensor = self.hf_model.model.encoder(
            torch.from_numpy(mels).to(self.hf_model.device)
        )[0]
        return encoded

    def _detect_language(self, opening: Iterable[tuple[Phrase, Tensor]]) -> str:
        """Print and give the language of most of the audio in some encoded phrases."""
        encodings = ((len(phrase.samples), encoded) for phrase, encoded in opening)
        language = self._commonest_language(encodings, self.languages)
        say(f"The language sounds like '{language}'. If not, give --language.")
        return language

    def language_of_clips(self, clips: Clips, indices: Sequence[int]) -> str:
        """Detect the language, among all, from a few clips that are spread over these."""
        places = np.unique(np.linspace(0, len(indices) - 1, _CLIPS_FOR_DETECTION).astype(int))
        waveforms = []
        for place in places:
            with suppress(Unusable):  # which is named when training comes to it
                waveforms.append(clips[indices[place]].samples)
        if not waveforms:
            raise UsageError(
                "None of the clips that the language is detected by can be read. Run 'halfstep "
                "check', or name the language."
            )
        encodings = ((len(samples), self.encode([samples])) for samples in waveforms)
        return self._commonest_language(encodings, among=())

    def _commonest_language(self, clips: Iterable[tuple[int, Tensor]], among: Sequence[str]) -> str:
        samples_by_language: Counter[str] = Counter()
        for length, encoded in clips:
            samples_by_language[self._likeliest_language(encoded, among)] += length
        [(language, _)] = samples_by_language.most_common(1)
        return language

    @torch.no_grad()
    @without_cudnn()
    def recognise(self, clips: Sequence[Clip]) -> list[Transcript]:
        """Transcribe clips by greedy decoding of whole windows. Longer ones are split at pauses."""
        transcripts = {}
        fitting: dict[str, list[int]] = {}
        for index, clip in enumerate(clips):
            if len(clip.samples) <= self.extractor.n_samples:
                fitting.setdefault(self._task_of(clip), []).append(index)
            else:
                with self.prompt.doing(self._task_of(clip)):
                    words = self.stream_words([clip.samples], False, self._language_of(clip))
                    transcripts[index] = Transcript(text_of(words))
        at_once = _WINDOWS_AT_ONCE * validation.batch_factor(self.model)
        for task, with_task in fitting.items():
            for start in range(0, len(with_task), at_once):
                indices = with_task[start : start + at_once]
                with self.prompt.doing(task):
                    decoded = self._recognise_windows([clips[index] for index in indices])
                transcripts.update(zip(indices, decoded, strict=True))
        return [
            replace(transcripts[index], is_translation=self._task_of(clip) == "translate")
            for index, clip in enumerate(clips)
        ]

    @torch.no_grad()
    @without_cudnn()
    def likelihood_fit(self, clip: Clip, decoys: Sequence[Sequence[int]]) -> float:
        """Compare the labels' loss with their loss after silence.

        Decoys would tell little, since the decoder finds some texts likelier with any audio.
        """
        heard, silence = self.encode([clip.samples, np.zeros_like(clip.samples)]).split(1)
        language = self._language_of(clip) or self._likeliest_language(heard)
        prompt = self.prompt.tokens(language, self._task_of(clip))
        loss = self._teacher_forced_loss(heard, prompt, clip.labels)
        return fits.fit(loss, [self._teacher_forced_loss(silence, prompt, clip.labels)])

    def words(self, samples: Floats, timed: bool) -> list[Word]:
        """Transcribe one window."""
        return list(self.stream_words([samples], timed))

    @torch.no_grad()
    @without_cudnn()
    def transcribe_window(self, samples: Floats) -> str:
        """Transcribe all of one window, without first finding the speech in it."""
        encoded = self.encode([samples])
        language = self.prompt.language or self._likeliest_language(encoded)
        [tokens] = self._generate(encoded, [language], len(samples))
        return self.input_format.decode(tokens)

    def stream_words(
        self, blocks: Iterable[Floats], timed: bool, language: str | None = None
    ) -> Iterator[Word]:
        """Transcribe the speech in a recording, phrase by phrase and all in one language."""
        encodings = self._encoded_phrases(blocks)
        language = language or self.prompt.language
        opening = []
        if language is None:
            opening = list(itertools.islice(encodings, _PHRASES_FOR_DETECTION))
            if not opening:
                return
            language = self._detect_language(opening)
        for phrase, encoded in itertools.chain(opening, encodings):
            words = self._words_of(phrase, encoded, language, timed)
            seconds = len(phrase.samples) / self.sample_rate
            yield from in_recording_time(words, phrase.start, seconds)

    def transcriber_for(self, blocks: Iterable[Floats]) -> Callable[[Floats], list[Word]]:
        """Keep to the language of the recording's first phrases, unless one is set."""
        language = self.prompt.language
        if language is None:
            opening = list(itertools.islice(self._encoded_phrases(blocks), _PHRASES_FOR_DETECTION))
            if opening:
                language = self._detect_language(opening)
        return lambda samples: list(self.stream_words([samples], timed=True, language=language))

    def _encoded_phrases(self, blocks: Iterable[Floats]) -> Iterator[tuple[Phrase, Tensor]]:
        for phrase in phrases(self._windows(blocks), self.sample_rate, self._wants_voices_only):
            yield phrase, self.encode([phrase.samples])

    @torch.no_grad()
    @without_cudnn()
    def _words_of(self, phrase: Phrase, encoded: Tensor, language: str, timed: bool) -> list[Word]:
        [text] = self._generate(encoded, [language], len(phrase.samples))
        if len(text) >= self.most_tokens(len(phrase.samples)):
            warn(f"Whisper failed to stop in the speech from {phrase.start:.0f} s on. Check it.")
        if not timed or not text:
            return [Word(word) for word in self.input_format.decode(text).split()]
        prompt = self.prompt.tokens(language)
        frames = len(phrase.is_speech)
        tokens = alignment.timed_tokens(self.hf_model, encoded, prompt, text, frames)
        words = alignment.as_words(tokens, self.input_format.decode)
        return alignment.fitted_to_speech(words, phrase.is_speech)

    def _allow(self, tokens: Container[int]) -> None:
        # Older converters read the list from the model's own config.
        for config in (self.hf_model.generation_config, self.hf_model.config):
            suppressed = getattr(config, "suppress_tokens", None)
            if suppressed:
                config.suppress_tokens = [token for token in suppressed if token not in tokens]

    def _language_of(self, clip: Clip) -> str | None:
        """Give the clip's own language, or else the model's, if either is known."""
        codes = {token: code for code, token in self.prompt.language_tokens.items()}
        return self.prompt.language if clip.language_token is None else codes[clip.language_token]

    def _task_of(self, clip: Clip) -> str:
        """Give the clip's own task, or else the model's."""
        tasks = {token: task for task, token in self.prompt.task_tokens.items()}
        return self.prompt.task if clip.task_token is None else tasks[clip.task_token]

    @torch.no_grad()
    @without_cudnn()
    def _likeliest_language(self, encoded: Tensor, among: Sequence[str] | None = None) -> str:
        """Detect the language of ``(1, positions, width)``, by default among those trained on."""
        tokens = self.prompt.language_tokens
        start = torch.tensor([[self.hf_model.generation_config.decoder_start_token_id]])
        output = self.hf_model(
            encoder_outputs=(encoded,), decoder_input_ids=start.to(encoded.device)
        )
        codes = (self.languages if among is None else among) or list(tokens)
        return codes[int(output.logits[0, 0, [tokens[code] for code in codes]].argmax())]

    def most_tokens(self, samples: int) -> int:
        """Give the number of tokens at which decoding that much audio is cut off."""
        by_length = token_limit(samples, self.sample_rate)
        return min(by_length, self.input_format.max_tokens - MAX_PROMPT_TOKENS)

    def _generate(self, encoded: Tensor, codes: list[str], longest: int) -> list[list[int]]:
        """Give each row's tokens of text, in its language. ``longest`` counts the most samples."""
        outputs = importlib.import_module("transformers.modeling_outputs")
        sequences = self.hf_model.generate(
            encoder_outputs=outputs.BaseModelOutput(last_hidden_state=encoded),
            language=[f"<|{code}|>" for code in codes] if self.prompt.language_tokens else None,
            max_new_tokens=self.most_tokens(longest),
            force_unique_generate_call=True,
        )
        first_special = self.tokenizer.eos_token_id
        return [[token for token in row if token < first_special] for row in sequences.tolist()]

    def _recognise_windows(self, clips: Sequence[Clip]) -> list[Transcript]:
        encodings = self.encode([clip.samples for clip in clips])
        rows = encodings.split(1)
        codes = [
            self._language_of(clip) or self._likeliest_language(encoded)
            for clip, encoded in zip(clips, rows, strict=True)
        ]
        texts = self._generate(encodings, codes, max(len(clip.samples) for clip in clips))
        transcripts = []
        for clip, encoded, language, text in zip(clips, rows, codes, texts, strict=True):
            loss = self._teacher_forced_loss(encoded, self.prompt.tokens(language), clip.labels)
            transcripts.append(Transcript(self.input_format.decode(text), loss, len(clip.labels)))
        return transcripts

    def _teacher_forced_loss(
        self, encoded: Tensor, prompt: list[int], labels: Sequence[int]
    ) -> float:
        """Give the labels' summed cross-entropy, for ``encoded (1, positions, width)``."""
        if len(prompt) + len(labels) > self.input_format.max_tokens:
            return math.inf
        tokens = torch.tensor([*prompt, *labels]).to(self.hf_model.device)
        output = self.hf_model(encoder_outputs=(encoded,), decoder_input_ids=tokens[None, :-1])
        logits = output.logits[0, len(prompt) - 1 :]
        return F.cross_entropy(logits, tokens[len(prompt) :], reduction="sum").item()

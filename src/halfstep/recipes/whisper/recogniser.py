"""A Whisper model with its tokenizer and prompt, from a run, a folder or the hub."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.data.audio import Floats
from halfstep.data.corpus.records import Utterance
from halfstep.decoding.words import Word, from_tokens
from halfstep.engine.options import RunOptions
from halfstep.models.whisper import Whisper
from halfstep.ops.multi_head import without_cudnn
from halfstep.recipes.common import corpora, hugging_face, validation
from halfstep.recipes.common.pretrained import Origin, PretrainedRecogniser
from halfstep.recipes.common.recognition import Transcript
from halfstep.recipes.store import description
from halfstep.recipes.whisper.clips import Clip, Clips
from halfstep.recipes.whisper.options import WhisperOptions
from halfstep.recipes.whisper.processor import load_input_format
from halfstep.recipes.whisper.prompt import MAX_PROMPT_TOKENS, Prompt

NAME = "whisper"

_WINDOWS_AT_ONCE = 8
_MAX_TOKENS_A_SECOND = 40
"""Enough for scripts that take three tokens a letter. Beyond it the decoder is in a loop."""
_MIN_ALIGNED_FRAMES = 16
_INCOMPLETE_CHARACTER = "\ufffd"


class WhisperRecogniser(PretrainedRecogniser):
    """Whisper. It trains with halfstep's forward pass, and decodes with transformers'."""

    recipe_name = NAME
    family = "Whisper"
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
            lora_rank=self.lora_rank, sinks=self.sinks, text=self.normaliser.to_json()
        )

    def processor(self) -> Any:
        """Make the processor that is exported with the model."""
        return hugging_face.import_transformers().WhisperProcessor(self.extractor, self.tokenizer)

    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        """Make clips, including those that are too long to train on."""
        return Clips(utterances, corpora.cache(options), self.input_format, self.normaliser)

    @torch.no_grad()
    @without_cudnn()
    def detect_language(self, clips: Sequence[Clip]) -> str:
        """Give the code of the language that the model finds in the most audio."""
        codes = {token: code for code, token in self.prompt.language_tokens.items()}
        samples_by_language: Counter[str] = Counter()
        for clip in clips:
            token = int(self.hf_model.detect_language(self._mels([clip])))
            samples_by_language[codes[token]] += len(clip.samples)
        [(language, _)] = samples_by_language.most_common(1)
        return language

    @torch.no_grad()
    @without_cudnn()
    def recognise(self, clips: Sequence[Clip]) -> list[Transcript]:
        """Transcribe clips by greedy decoding of whole windows. Longer ones are split at pauses."""
        transcripts = {}
        fitting = []
        for index, clip in enumerate(clips):
            if len(clip.samples) <= self.extractor.n_samples:
                fitting.append(index)
            else:
                transcripts[index] = self.recognise_long(clip.samples)
        at_once = _WINDOWS_AT_ONCE * validation.batch_factor(self.model)
        for start in range(0, len(fitting), at_once):
            indices = fitting[start : start + at_once]
            decoded = self._recognise_windows([clips[index] for index in indices])
            transcripts.update(zip(indices, decoded, strict=True))
        return [transcripts[index] for index in range(len(clips))]

    @torch.no_grad()
    @without_cudnn()
    def words(self, samples: Floats, timed: bool) -> list[Word]:
        """Transcribe one window. With ``timed``, the times come from the cross-attention."""
        clips = [Clip(id="", samples=samples, labels=[], seconds=0)]
        mels = self._mels(clips)
        if not timed:
            [tokens] = self._generate(clips, input_features=mels).tolist()
            return [Word(text) for text in self._text_of(tokens).split()]

        self._choose_alignment_heads()
        speech_frames = max(len(samples) // self.extractor.hop_length, _MIN_ALIGNED_FRAMES)
        is_speech = torch.arange(mels.shape[2]) < speech_frames
        output = self._generate(
            clips,
            input_features=mels,
            attention_mask=is_speech[None].to(mels.device),
            return_token_timestamps=True,
            return_dict_in_generate=True,
            output_scores=True,
        )
        [tokens] = output["sequences"].tolist()
        [end_times] = output["token_timestamps"].tolist()
        return self._timed_words(tokens, end_times, _probabilities(tokens, output["scores"]))

    def _mels(self, clips: Sequence[Clip]) -> Tensor:
        """Give ``(batch, bands, frames)`` of whole windows, on the model's device."""
        log_mel = self.input_format.log_mel
        mels = [log_mel.of_clip(clip.samples, log_mel.window_frames) for clip in clips]
        return torch.from_numpy(np.stack(mels)).to(self.hf_model.device)

    def _generate(self, clips: Sequence[Clip], **inputs: Any) -> Any:
        longest_seconds = max(len(clip.samples) for clip in clips) / self.sample_rate
        max_new_tokens = min(
            int(_MAX_TOKENS_A_SECOND * (longest_seconds + 1)),
            self.input_format.max_tokens - MAX_PROMPT_TOKENS,
        )
        return self.hf_model.generate(
            max_new_tokens=max_new_tokens, force_unique_generate_call=True, **inputs
        )

    def _text_of(self, tokens: Sequence[int]) -> str:
        """Decode tokens without the special ones, of which the end token is the first."""
        text_tokens = [token for token in tokens if token < self.tokenizer.eos_token_id]
        return str(self.tokenizer.decode(text_tokens, clean_up_tokenization_spaces=False))

    def _recognise_windows(self, clips: Sequence[Clip]) -> list[Transcript]:
        encoder_outputs = self.hf_model.model.encoder(self._mels(clips))
        sequences = self._generate(clips, encoder_outputs=encoder_outputs).tolist()
        prompt_length = self.prompt.length
        transcripts = []
        for row, (clip, tokens) in enumerate(zip(clips, sequences, strict=True)):
            encoded = encoder_outputs[0][row : row + 1]
            # The prompt is the decoded one, since that may have a detected language.
            loss = self._teacher_forced_loss(encoded, tokens[:prompt_length], clip.labels)
            transcripts.append(Transcript(self._text_of(tokens), loss, len(clip.labels)))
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

    def _choose_alignment_heads(self) -> None:
        """Time words by all heads of the decoder's upper half, unless the checkpoint names some."""
        generation_config = self.hf_model.generation_config
        if getattr(generation_config, "alignment_heads", None):
            return
        config = self.hf_model.config
        layers = range(config.decoder_layers // 2, config.decoder_layers)
        heads = range(config.decoder_attention_heads)
        generation_config.alignment_heads = [[layer, head] for layer in layers for head in heads]

    def _timed_words(
        self, tokens: list[int], end_times: list[float], probabilities: list[float]
    ) -> list[Word]:
        """Join tokens into words. Each token starts when the one before it ends."""
        fragments = []
        first = 1
        for last in range(1, len(tokens)):
            text = self._text_of(tokens[first : last + 1])
            # A token may hold part of a character, which then waits for the rest.
            if text.endswith(_INCOMPLETE_CHARACTER) and last < len(tokens) - 1:
                continue
            start = end_times[first - 1]
            confidence = min(probabilities[first : last + 1])
            fragments.append(Word(text, start, max(end_times[last], start), confidence=confidence))
            first = last + 1
        return from_tokens(fragments)


def _probabilities(tokens: list[int], scores: Sequence[Tensor]) -> list[float]:
    """Give each token's probability, from each step's ``(1, vocabulary)``. The prompt's are 1."""
    prompt_length = len(tokens) - len(scores)
    steps = zip(scores, tokens[prompt_length:], strict=True)
    generated = torch.stack([logits[0].float().softmax(0)[token] for logits, token in steps])
    return [1.0] * prompt_length + list(generated.tolist())

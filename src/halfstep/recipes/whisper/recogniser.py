"""A Whisper model with its tokenizer and prompt, from a run, a folder or the hub."""

import importlib
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.data.audio import Floats
from halfstep.data.corpus.utterance import Utterance
from halfstep.decoding.words import Word, from_pieces, text_of
from halfstep.engine.options import RunOptions
from halfstep.models import whisper
from halfstep.recipes.capabilities import Exporter
from halfstep.recipes.common import corpora, pretrained, recognition
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.common.recognition import Heard, TimedRecogniser
from halfstep.recipes.store import description
from halfstep.recipes.whisper.clips import Clip, Clips, Input, collate
from halfstep.recipes.whisper.options import WhisperOptions
from halfstep.runtime.errors import UsageError, unknown

LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")

_MULTILINGUAL_TOKENS = 51865
_WINDOWS_AT_ONCE = 8
_MOST_TOKENS_A_SECOND = 40
"""Enough for scripts that take three tokens a letter. Beyond it the decoder is in a loop."""


def input_of(name: str) -> Input:
    with pretrained.loading(name) as transformers:
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
        tokenizer = transformers.WhisperTokenizer.from_pretrained(name)
    if len(tokenizer) < 256:
        raise UsageError(f"{name} has no tokenizer. Save the processor beside the model.")
    return Input(extractor, tokenizer, pretrained.configuration(name).max_target_positions)


class Whisper(TimedRecogniser, Exporter):
    model: nn.Module

    def __init__(self, origin: Origin, options: WhisperOptions) -> None:
        self.lora_rank: int | None = None
        self.sinks: list[int] = []
        if origin.run:
            self.lora_rank, self.sinks = description.read(
                origin.run, lambda saved: (saved["lora_rank"], saved["sinks"])
            )
        self.stock, missing = origin.model(
            "AutoModelForSpeechSeq2Seq", self.lora_rank, LORA_TARGETS
        )
        if lacking := sorted(missing - {"proj_out.weight"}):
            raise UsageError(f"{origin.name} is incomplete: it lacks '{lacking[0]}'.")
        if not origin.resumes:
            self.lora_rank, self.sinks = None, []
        self.form = input_of(origin.name)
        self.sample_rate: int = self.form.extractor.sampling_rate
        self.window_seconds: float = self.form.extractor.chunk_length
        self.settings = self.stock.generation_config
        self.settings.update(forced_decoder_ids=None, num_beams=1, return_timestamps=False)
        self._complete_settings()
        self._set_prompt(options.language, options.task)

    @classmethod
    def create(cls, folder: Path, options: WhisperOptions) -> Self:
        """Make the model that a run folder describes, with its adapters if it has any."""
        recogniser = cls(Origin.of_run(folder), options)
        recogniser.assemble(options.device)
        return recogniser

    @classmethod
    def load(cls, path: Path, options: WhisperOptions) -> Self:
        """Open a run, a transformers folder or a model on the hub, with any adapters merged."""
        recogniser = cls(Origin.of(path, "whisper"), options)
        recogniser.assemble(options.device)
        return recogniser

    def _complete_settings(self) -> None:
        """Older checkpoints do not list their prompt's tokens, but their tokenizers have them."""
        settings, tokens = self.settings, self.form.tokenizer.get_added_vocab()
        known = {
            "is_multilingual": self.stock.config.vocab_size >= _MULTILINGUAL_TOKENS,
            "no_timestamps_token_id": tokens.get("<|notimestamps|>"),
        }
        if getattr(settings, "is_multilingual", known["is_multilingual"]):
            codes = (f"<|{code}|>" for code in self._codes.values())
            known["lang_to_id"] = {code: tokens[code] for code in codes if code in tokens}
            known["task_to_id"] = {
                task: tokens.get(f"<|{task}|>") for task in ("transcribe", "translate")
            }
        vars(settings).update(
            {k: v for k, v in known.items() if getattr(settings, k, None) is None}
        )
        settings._from_model_config = False  # or saving and loading would drop all that
        vars(self.stock.config).pop("forced_decoder_ids", None)

    @property
    def _codes(self) -> dict[str, str]:
        """By the languages' names."""
        return dict(importlib.import_module(type(self.form.tokenizer).__module__).TO_LANGUAGE_CODE)

    @property
    def languages(self) -> dict[str, int]:
        """Tokens by language code. A model for English alone has none."""
        is_multilingual = getattr(self.settings, "is_multilingual", False)
        tokens = getattr(self.settings, "lang_to_id", {}) if is_multilingual else {}
        return {token.strip("<|>"): number for token, number in tokens.items()}

    def _set_prompt(self, language: str | None, task: str | None) -> None:
        codes = self._codes
        language = (language or getattr(self.settings, "language", None) or "").strip("<|>").lower()
        language = codes.get(language, language.replace("_", "-").partition("-")[0])
        if not self.languages:
            if language not in ("", "en") or task == "translate":
                raise UsageError("This Whisper only transcribes English. Take one without '.en'.")
            return
        if language and language not in self.languages:
            raise unknown("language of Whisper's named", language, [*self.languages, *codes])
        self.settings.language = language or None
        self.settings.task = task or getattr(self.settings, "task", None) or "transcribe"

    def prompt(self) -> list[int]:
        settings, middle = self.settings, []
        if self.languages:
            middle = [
                self.languages[settings.language],
                settings.task_to_id[settings.task],
            ]
        plain = self.form.tokenizer.convert_tokens_to_ids("<|notimestamps|>")
        return [settings.decoder_start_token_id, *middle, plain]

    @torch.no_grad()
    def detect_language(self, clips: Sequence[Clip]) -> str:
        """The one that the model finds in the most audio."""
        votes, codes = Counter[str](), {number: code for code, number in self.languages.items()}
        for clip in clips:
            votes[codes[int(self.stock.detect_language(self._mels([clip])))]] += len(clip.samples)
        return votes.most_common(1)[0][0]

    def assemble(self, device: torch.device | str | None) -> None:
        """Make ``model``, with LoRA if ``lora_rank`` is set."""
        if self.lora_rank:
            pretrained.add_lora(self.stock, self.lora_rank, LORA_TARGETS)
        self.stock.model.encoder.embed_positions.requires_grad_(False)
        self.model = whisper.Whisper(self.stock.to(device), self.sinks).eval()

    def files(self) -> dict[str, bytes]:
        parts = self.stock.config, self.settings, self.form.extractor, self.form.tokenizer
        own = description.file(lora_rank=self.lora_rank, sinks=self.sinks)
        return pretrained.description_files(*parts) | own

    def export(self, folder: Path) -> None:
        form = self.form
        processor = pretrained.library().WhisperProcessor(form.extractor, form.tokenizer)
        for part in (self.stock, form.extractor, processor):
            part.save_pretrained(folder)

    def export_hint(self, folder: Path) -> str:
        """Say how transformers loads the folder."""
        return pretrained.export_hint(folder)

    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        return Clips(utterances, corpora.cache(options), self.form)

    def _mels(self, clips: Sequence[Clip]) -> Tensor:
        return collate(clips, self.form, whole_window=True).mels.to(self.stock.device)

    def _generate(self, clips: Sequence[Clip], **given: Any) -> Any:
        longest = max(len(clip.samples) for clip in clips) / self.sample_rate
        most = min(int(_MOST_TOKENS_A_SECOND * (longest + 1)), self.form.max_tokens - 4)
        return self.stock.generate(max_new_tokens=most, force_unique_generate_call=True, **given)

    def _text(self, tokens: Sequence[int]) -> str:
        spoken = [token for token in tokens if token < self.form.tokenizer.eos_token_id]
        return str(self.form.tokenizer.decode(spoken, clean_up_tokenization_spaces=False))

    @torch.no_grad()
    def recognise(self, clips: Sequence[Clip]) -> list[Heard]:
        """By real decoding of whole windows. Longer clips are cut at their pauses."""
        heard, fitting = {}, []
        for at, clip in enumerate(clips):
            if len(clip.samples) <= self.form.extractor.n_samples:
                fitting.append(at)
            else:
                words = recognition.transcribe(self, [clip.samples], timed=False)
                heard[at] = Heard(text_of(words), math.inf, 0)
        for start in range(0, len(fitting), _WINDOWS_AT_ONCE):
            some = fitting[start : start + _WINDOWS_AT_ONCE]
            heard |= zip(some, self._recognise([clips[at] for at in some]), strict=True)
        return [heard[at] for at in range(len(clips))]

    def _recognise(self, clips: Sequence[Clip]) -> list[Heard]:
        encoded = self.stock.model.encoder(self._mels(clips))
        outputs = self._generate(clips, encoder_outputs=encoded).tolist()
        heard, count = [], 4 if self.languages else 2
        for row, (clip, tokens) in enumerate(zip(clips, outputs, strict=True)):
            forced, loss = torch.tensor([*tokens[:count], *clip.labels]), math.inf
            if len(forced) <= self.form.max_tokens:
                memory, forced = encoded[0][row : row + 1], forced.to(self.stock.device)
                found = self.stock(encoder_outputs=(memory,), decoder_input_ids=forced[None, :-1])
                logits = found.logits[0, count - 1 :]
                loss = F.cross_entropy(logits, forced[count:], reduction="sum").item()
            heard.append(Heard(self._text(tokens), loss, len(clip.labels)))
        return heard

    @torch.no_grad()
    def words(self, samples: Floats, timed: bool) -> list[Word]:
        clips = [Clip("", samples, [], 0)]
        mels = self._mels(clips)
        if not timed:
            tokens = self._generate(clips, input_features=mels)[0].tolist()
            return list(map(Word, self._text(tokens).split()))
        if not getattr(self.settings, "alignment_heads", None):  # then all of the upper half
            config = self.stock.config
            layers = range(config.decoder_layers // 2, config.decoder_layers)
            heads = range(config.decoder_attention_heads)
            self.settings.alignment_heads = [[layer, head] for layer in layers for head in heads]
        real = torch.arange(mels.shape[2]) < max(len(samples) // self.form.extractor.hop_length, 16)
        found = self._generate(
            clips,
            input_features=mels,
            attention_mask=real[None].to(mels.device),
            return_token_timestamps=True,
        )
        return self._timed(found["sequences"][0].tolist(), found["token_timestamps"][0].tolist())

    def _timed(self, tokens: list[int], ends: list[float]) -> list[Word]:
        """A token may hold part of a character, which then waits for the rest."""
        pieces, first = [], 1
        for at in range(1, len(tokens)):
            text = self._text(tokens[first : at + 1])
            if not text.endswith("\ufffd") or at == len(tokens) - 1:
                pieces.append(Word(text, ends[first - 1], max(ends[at], ends[first - 1])))
                first = at + 1
        return from_pieces(pieces)

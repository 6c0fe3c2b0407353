"""A wav2vec2 model with its vocabulary, from a run, a folder or the hub."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from halfstep.data.audio import Floats
from halfstep.data.corpus.utterance import Utterance
from halfstep.decoding.beam import Alphabet
from halfstep.decoding.words import text_of
from halfstep.engine.options import RunOptions
from halfstep.models.wav2vec2.model import for_training
from halfstep.ops.ctc import ctc_losses
from halfstep.recipes.capabilities import Exporter
from halfstep.recipes.common import corpora, pretrained, recognition
from halfstep.recipes.common.ctc import CtcRecogniser
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.common.recognition import Heard
from halfstep.recipes.store import description
from halfstep.recipes.wav2vec2.clips import MAX_SECONDS, Clip, Clips, Input, collate
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj", "intermediate_dense", "output_dense")


def feature_extractor(name: str, config: Any) -> Any:
    kind = pretrained.library().Wav2Vec2FeatureExtractor
    try:
        return kind.from_pretrained(name)
    except OSError:  # a bare model: the rule is that a mask goes with layer norms only
        return kind(return_attention_mask=getattr(config, "feat_extract_norm", "layer") == "layer")


class Wav2Vec2(CtcRecogniser, Exporter):
    window_seconds = 30.0

    def __init__(self, origin: Origin) -> None:
        self.lora_rank: int | None = None
        if origin.run:
            self.lora_rank = description.read(origin.run, lambda saved: saved["lora_rank"])
        self.stock, missing = origin.model("AutoModelForCTC", self.lora_rank, LORA_TARGETS)
        self.lora_rank = self.lora_rank if origin.resumes else None
        config = self.stock.config
        if getattr(config, "adapter_attn_dim", None) and not origin.run:
            say(f"{origin.name} has an adapter for each language, and its default one is loaded.")
        self.extractor = feature_extractor(origin.name, config)
        self.form = Input.of(config, self.extractor)
        self.sample_rate = self.form.sample_rate
        has_head = "lm_head.weight" not in missing
        own = Vocabulary.read(origin.name, config.vocab_size) if has_head else None
        self.has_head, self.vocabulary = own is not None, own or Vocabulary()
        if lacking := sorted(k for k in missing if "lm_head" not in k and "masked_spec" not in k):
            raise UsageError(f"{origin.name} is incomplete: it lacks '{lacking[0]}'.")
        if any("masked_spec_embed" in key for key in missing):
            nn.init.zeros_(self.stock.base_model.masked_spec_embed)

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that a run folder describes, with its adapters if it has any."""
        recogniser = cls(Origin.of_run(folder))
        recogniser.assemble(options.device)
        return recogniser

    @classmethod
    def load(cls, path: Path, options: RunOptions) -> Self:
        """Open a run, a transformers folder or a model on the hub, with any adapters merged."""
        recogniser = cls(Origin.of(path, "wav2vec2"))
        if not recogniser.has_head:
            raise UsageError(
                f"{path} has no CTC head and vocabulary of characters, so it cannot transcribe. "
                "Fine-tune it first: halfstep train wav2vec2 DATA --from MODEL --out RUN"
            )
        recogniser.assemble(options.device)
        return recogniser

    def learn_to_spell(self, texts: Sequence[str]) -> None:
        """Give the head a class for each character of the normalised texts."""
        new, old = self.vocabulary.missing(texts), self.stock.lm_head
        if self.has_head and not new:
            return
        known, self.vocabulary = self.vocabulary, self.vocabulary.extended(texts)
        head = self.stock.lm_head = nn.Linear(old.in_features, len(self.vocabulary.tokens))
        self.stock.config.vocab_size, self.stock.config.pad_token_id = (
            head.out_features,
            known.blank,
        )
        shown = " ".join(new[:60]) + (" ..." if new[60:] else "")
        if not self.has_head:
            say(f"The checkpoint has no CTC head for characters, so it gets one for: {shown}")
            return
        say(f"The head grows by {len(new)} character(s) that the checkpoint lacks: {shown}")
        letters = [at for at, spelling in enumerate(known.spellings) if spelling.strip()]
        with torch.no_grad():  # an average letter never wins, so transcripts start out unchanged
            for wide, narrow in ((head.weight, old.weight), (head.bias, old.bias)):
                wide[:] = narrow[letters].mean(0)
                wide[: len(narrow)] = narrow

    def assemble(self, device: torch.device | str | None) -> None:
        """Make ``model``: with LoRA if ``lora_rank`` is set, and with the front end frozen."""
        if self.lora_rank:
            pretrained.add_lora(self.stock, self.lora_rank, LORA_TARGETS)
            self.stock.lm_head.requires_grad_(True)
        self.stock.freeze_feature_encoder()
        self.model = for_training(
            self.stock.to(device), self.extractor.return_attention_mask
        ).eval()

    def files(self) -> dict[str, bytes]:
        parts = self.stock.config, self.extractor, self.vocabulary.tokenizer()
        return pretrained.description_files(*parts) | description.file(lora_rank=self.lora_rank)

    def export(self, folder: Path) -> None:
        processor = pretrained.library().Wav2Vec2Processor(
            self.extractor, self.vocabulary.tokenizer()
        )
        for part in (self.stock, self.extractor, processor):
            part.save_pretrained(folder)

    def export_hint(self, folder: Path) -> str:
        """Say how transformers loads the folder."""
        return pretrained.export_hint(folder)

    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        clips = Clips(utterances, corpora.cache(options), self.form, self.vocabulary)
        if missing := self.vocabulary.missing(clips.texts[row] for row in clips.rows):
            say(f"The model cannot spell {' '.join(missing)}; those count as errors.")
        return clips

    @property
    def alphabet(self) -> Alphabet:
        form, gap = self.form, next(iter(self.vocabulary.encode(" ")), None)
        step = form.hop * form.reduction / form.sample_rate
        return Alphabet(self.vocabulary.blank, gap, gap is not None, step)

    @property
    def spellings(self) -> list[str]:
        return self.vocabulary.spellings

    def spelled(self, word: str) -> tuple[str, list[list[int]]]:
        written = self.vocabulary.normalise(word)
        if written.lower() != word or self.vocabulary.missing([written]):
            return word, []
        classes = self.vocabulary.encode(written)
        return "".join(self.spellings[number] for number in classes), [classes]

    def clip(self, samples: Floats) -> Clip:
        return Clip("", self.form.prepared(samples), [], 0)

    def scored(self, clips: Sequence[Clip]) -> tuple[Tensor, list[int], Tensor]:
        batch, blank = self.on_device(collate(clips)), self.vocabulary.blank
        log_probs, frames = self.model(batch.waves, batch.lengths)
        return (
            log_probs,
            frames,
            ctc_losses(log_probs, frames, batch.labels, batch.label_lengths, blank),
        )

    def recognise(self, clips: Sequence[Clip]) -> list[Heard]:
        if clips[0].seconds > MAX_SECONDS:  # then it is alone in its batch
            words = recognition.transcribe(self, [clips[0].samples], timed=False)
            return [Heard(text_of(words), math.inf, 0)]
        return super().recognise(clips)

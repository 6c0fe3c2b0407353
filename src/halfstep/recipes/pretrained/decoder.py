"""What the kinds share whose decoder writes token after token, from a prompt to an end token."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from halfstep.data.corpus.recordings import Recordings
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.words import Word
from halfstep.engine.loss import Loss
from halfstep.ops.cross_entropy import IGNORED
from halfstep.recipes.common.hugging_face import HfConfig, HfModel
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.common.recognition import token_limit
from halfstep.recipes.pretrained import generation
from halfstep.recipes.pretrained.batches import Batch
from halfstep.recipes.pretrained.fixed_tokens import fixed_tokens
from halfstep.recipes.pretrained.kind import Kind, Recognised
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.recipes.pretrained.prompts import Prompts
from halfstep.runtime.system.console import warn
from halfstep.runtime.trees import widen

_CHARACTERS_SHOWN = 60

Inputs = dict[str, Any]
"""Keyword arguments of a model's ``forward`` and ``generate``."""


class DecoderKind(Kind):
    """A model that is trained by cross-entropy, with the true tokens before each as its input."""

    writes_freely = True
    own_shift: int
    """By how many places the model's ``forward`` is meant to shift its labels in its loss."""
    prompts: Prompts

    def __init__(self, origin: Origin, config: HfConfig, options: PretrainedOptions) -> None:
        super().__init__(origin, config, options)
        classes = config.get_text_config(decoder=True).vocab_size
        self.generation_config = generation.load_config(origin.name, config)
        self.ending = generation.Ending.of(
            origin.name, self.generation_config, self.tokenizer, classes
        )
        self.units = fixed_tokens(self.tokenizer, classes, self.ending.token)

    # Texts

    def fit_to(self, clips: Recordings, normaliser: Normaliser) -> None:
        """Say which prompt each language gets, and name the characters that cannot be learnt."""
        for listed in dict.fromkeys(clips.column("language")):
            self.prompts.announce(normaliser.for_row(listed).language)
        if any("translat" in task.lower() for task in set(clips.column("task")) if task):
            warn("The data has rows to translate, but every row gets the prompt to transcribe.")
        missing = self.missing(list(clips.in_use(clips.texts)))
        if missing:
            warn(
                f"The model's tokenizer cannot write {' '.join(missing[:_CHARACTERS_SHOWN])}, so "
                "the clips with those are left out. Respell them, or take a CTC or transducer "
                "model, whose head grows."
            )

    def missing(self, texts: Sequence[str]) -> list[str]:
        """Give the characters that would become the unknown token, or nothing."""
        return self.units.missing(texts)

    def labels(self, text: str, language: str | None) -> list[int]:
        """Give all that the decoder writes after its prompt."""
        return [*self.opening(language), *self.units.encode(text), self.ending.token]

    @abstractmethod
    def opening(self, language: str | None) -> Sequence[int]:
        """Give the tokens that the decoder writes before the text."""

    def most_tokens(self, sample_count: int) -> int:
        """Give the number of tokens at which decoding that much audio is cut off."""
        by_length = token_limit(sample_count, self.sample_rate)
        return min(by_length, self.max_labels or by_length)

    # The model

    def adopt(self, model: HfModel, missing: Collection[str]) -> Collection[str]:
        """Make ``generate`` decode as halfstep does, here and in an export."""
        most_tokens = self.most_tokens(int(self.max_seconds * self.sample_rate))
        generation.make_greedy(model.generation_config, self.ending, most_tokens)
        return missing

    # Losses and words

    @abstractmethod
    def prompted(self, model: HfModel, batch: Batch) -> Inputs:
        """Give the audio, or what can be computed of it once, with the prompt."""

    @abstractmethod
    def logits(self, model: HfModel, prompted: Inputs, earlier: Tensor) -> Tensor:
        """Predict the token after the prompt and after each of ``earlier (rows, tokens)``."""

    @abstractmethod
    def labelled(self, model: HfModel, batch: Batch) -> Inputs:
        """Give the arguments, ``labels`` among them, from which the model computes its own loss."""

    def for_decoding(self, prompted: Inputs, batch: Batch) -> Inputs:
        """Give the arguments of ``generate``."""
        return prompted

    def losses(self, model: HfModel, batch: Batch) -> Tensor:
        """Sum the cross-entropy of each clip's labels. Nothing before them is scored."""
        return self._losses(model, batch, self.prompted(model, batch))

    def _losses(self, model: HfModel, batch: Batch, prompted: Inputs) -> Tensor:
        logits = self.logits(model, prompted, batch.labels[:, :-1])
        return _cross_entropy(logits, batch.labels_padded_with(IGNORED))

    def plain_loss(self, model: HfModel, batch: Batch) -> float:
        """Make ``generate`` write the labels, and add up what it gave each of them."""
        labels = batch.labels[0]
        inputs = self.plain_inputs(batch)
        logits = generation.logits_when_forced(model, inputs, labels.tolist())
        return float(F.cross_entropy(logits.cpu().double(), labels.cpu(), reduction="sum"))

    def plain_inputs(self, batch: Batch) -> Inputs:
        """Give the audio and the prompt as the model's processor would."""
        return batch.inputs

    def own_loss(self, model: HfModel, batch: Batch) -> Tensor | None:
        """Give the model its labels, with the prompt and the padding marked as ignored."""
        loss: Tensor | None = model(**self.labelled(model, batch)).loss
        return loss

    def known_mistakes(self, model: HfModel, batch: Batch) -> dict[str, Loss]:
        """Score the model's own logits with its labels in the wrong places."""
        inputs = self.labelled(model, batch)
        logits = model(**inputs).logits
        mistakes = {}
        for words, shift in (
            ("shifts the labels twice", self.own_shift + 1),
            ("does not shift the labels as decoding does", 0),
        ):
            targets = F.pad(inputs["labels"][:, shift:], (0, shift), value=IGNORED)
            total = _cross_entropy(logits, targets).sum()
            mistakes[words] = Loss(total, count=(targets != IGNORED).sum())
        return mistakes

    def decode(self, model: HfModel, batch: Batch) -> list[list[Word]]:
        """Write each row's likeliest token until that is the end token, or too many have come."""
        return self._decode(model, batch, self.prompted(model, batch), warns=True)

    def recognise(self, model: HfModel, batch: Batch) -> Recognised:
        """Share between the two what ``prompted`` computes."""
        prompted = self.prompted(model, batch)
        return Recognised(
            words=self._decode(model, batch, prompted, warns=False),
            losses=self._losses(model, batch, prompted),
        )

    def _decode(
        self, model: HfModel, batch: Batch, prompted: Inputs, warns: bool
    ) -> list[list[Word]]:
        limits = [self.most_tokens(count) for count in batch.sample_counts.tolist()]
        rows = generation.greedy(model, self.for_decoding(prompted, batch), limits, self.ending)
        if warns and any(len(row) == limit for row, limit in zip(rows, limits, strict=True)):
            warn("The decoder failed to stop, and was cut off. Check the transcript.")
        return [self.words_of(row) for row in rows]

    def words_of(self, tokens: Sequence[tuple[int, Word]]) -> list[Word]:
        """Join what the decoder wrote into words."""
        return self.units.words(tokens)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Sum each row's losses, for ``(rows, tokens, classes)`` and ``(rows, tokens)``."""
    losses = F.cross_entropy(
        widen(logits).flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="none"
    )
    return losses.view(targets.shape).sum(1)

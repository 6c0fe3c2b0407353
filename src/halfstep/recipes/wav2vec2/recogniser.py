"""A wav2vec2 model with its vocabulary, from a run, a folder or the hub."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from halfstep.data.audio import Floats
from halfstep.data.corpus.records import Utterance
from halfstep.decoding.beam import Alphabet
from halfstep.engine.options import RunOptions
from halfstep.models.wav2vec2.model import wrap_ctc_model
from halfstep.ops.ctc import ctc_losses
from halfstep.recipes.common import corpora, hf_checkpoints, hugging_face, mms
from halfstep.recipes.common.ctc import CtcOutput, CtcRecogniser, Spelling
from halfstep.recipes.common.hugging_face import HfConfig, HfExtractor
from halfstep.recipes.common.pretrained import Origin, PretrainedRecogniser
from halfstep.recipes.common.recognition import warn_of_unwritable
from halfstep.recipes.exporting.onnx.capability import OnnxExporter, OnnxModel
from halfstep.recipes.store import description
from halfstep.recipes.wav2vec2 import heads, onnx
from halfstep.recipes.wav2vec2.clips import MAX_SECONDS, Clip, Clips, InputFormat, collate
from halfstep.recipes.wav2vec2.options import Wav2Vec2Options
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary
from halfstep.runtime.system.console import say, warn

NAME = "wav2vec2"


def load_extractor(name: str, config: HfConfig) -> HfExtractor:
    """Load a model's feature extractor, or make the usual one if it was saved without."""
    extractor_class = hugging_face.import_transformers().Wav2Vec2FeatureExtractor
    extractor = hf_checkpoints.find_extractor(name, extractor_class)
    if extractor is not None:
        return extractor
    warn(f"{name} has no feature extractor, so normalised audio at 16 kHz is assumed.")
    # transformers' rule is that only models with layer norms take an attention mask.
    has_layer_norms = getattr(config, "feat_extract_norm", "layer") == "layer"
    return extractor_class(return_attention_mask=has_layer_norms)


class Wav2Vec2Recogniser(CtcRecogniser, PretrainedRecogniser, OnnxExporter):
    """wav2vec2 or a relative, with a CTC head over characters or phones."""

    recipe_name = NAME
    family = "wav2vec2 with its relatives (XLS-R, HuBERT, WavLM)"
    auto_class = "AutoModelForCTC"
    lora_targets = ("q_proj", "k_proj", "v_proj", "out_proj", "intermediate_dense", "output_dense")
    window_seconds = 30.0
    max_clip_seconds = MAX_SECONDS

    def __init__(self, origin: Origin, options: Wav2Vec2Options) -> None:
        super().__init__(origin, options)
        self.require_weights(origin, optional=("lm_head", "masked_spec"))
        if any("masked_spec_embed" in key for key in self.missing_weights):
            nn.init.zeros_(self.hf_model.base_model.masked_spec_embed)
        config = self.hf_model.config
        language = None if origin.run else self._load_mms_language(origin.name, options.language)

        self.extractor = load_extractor(origin.name, config)
        self.input_format = InputFormat.of(config, self.extractor)
        self.sample_rate = self.input_format.sample_rate

        has_head = "lm_head.weight" not in self.missing_weights
        drops_head = options.new_head and not origin.is_resumed
        self.came_with_head = has_head and not drops_head
        vocabulary: Vocabulary | None = Vocabulary()
        if self.came_with_head:
            vocabulary = heads.read_vocabulary(origin, config, language)
        if vocabulary is None:
            raise heads.missing_vocabulary_error(origin.name)
        self.vocabulary = vocabulary
        if vocabulary.has_phones:  # whose case and marks tell them apart
            self.normaliser = replace(self.normaliser, is_on=False)
        if has_head and drops_head:
            warn(f"The trained head of {origin.name} is dropped, as --new-head asks.")

    def _load_mms_language(self, checkpoint: str, wanted: str | None) -> str | None:
        """Load MMS's adapter for a language, and give its name. Warn if the default one stays."""
        languages = mms.Languages.of(checkpoint, self.hf_model.config)
        if languages is None:
            return None
        name = languages.find(wanted) if wanted else None
        if name:
            languages.load(self.hf_model, name)
        else:
            cause = languages.lack_of(wanted) if wanted else "--language chooses MMS's adapter."
            warn(f"{cause} The default one, for '{languages.default}', is used.")
        return name

    def extend_head(self, texts: Sequence[str]) -> None:
        """Give the head and the vocabulary a class for each token of the normalised texts."""
        if self.vocabulary.has_phones:
            heads.require_phones(self.vocabulary, texts)
            say("The head's classes are phones, so the transcripts are read as phones.")
        new_tokens = self.vocabulary.missing(texts)
        if self.came_with_head and not new_tokens:
            return
        old_head = self.hf_model.lm_head
        old_vocabulary = self.vocabulary
        self.vocabulary = old_vocabulary.extended(texts)
        head = nn.Linear(old_head.in_features, len(self.vocabulary.tokens))
        self.hf_model.lm_head = head
        self.hf_model.config.vocab_size = head.out_features
        self.hf_model.config.pad_token_id = self.vocabulary.blank

        heads.say_growth(new_tokens, self.came_with_head, old_vocabulary.has_phones)
        if self.came_with_head:
            _copy_into_wider_head(old_head, head, old_vocabulary)

    def trainable_model(self) -> nn.Module:
        """Freeze the convolutional feature encoder. The head is trained, even with LoRA."""
        self.hf_model.lm_head.requires_grad_(True)
        self.hf_model.freeze_feature_encoder()
        return wrap_ctc_model(self.hf_model, self.extractor.return_attention_mask)

    def files(self) -> dict[str, bytes]:
        """Give all of the model but its weights, as entries of ``Recipe.files``."""
        tokenizer = self.vocabulary.tokenizer()
        hf_files = hugging_face.run_files(self.hf_model.config, self.extractor, tokenizer)
        return hf_files | description.file(
            lora_rank=self.lora_rank, units=self.vocabulary.units, text=self.normaliser.to_json()
        )

    def processor(self) -> Any:
        """Make the processor that is exported with the model."""
        transformers = hugging_face.import_transformers()
        return transformers.Wav2Vec2Processor(self.extractor, self.vocabulary.tokenizer())

    @property
    def alphabet(self) -> Alphabet:
        """Words end with the space's class, if the vocabulary has one."""
        return self.text_alphabet(
            blank=self.vocabulary.blank,
            space=self.vocabulary.space_class,
            frame_seconds=self.input_format.frame_seconds,
        )

    @property
    def class_texts(self) -> list[str]:
        """What each class writes."""
        return self.vocabulary.class_texts

    def spell(self, word: str) -> Spelling:
        """Spell a word, unless it has punctuation or a character that the vocabulary lacks."""
        normalised = self.vocabulary.normalise(word, self.normaliser)
        if self.normaliser.lower(normalised) != word or self.vocabulary.missing([normalised]):
            return Spelling(word, sequences=[])
        classes = self.vocabulary.encode(normalised)
        written = "".join(self.class_texts[number] for number in classes)
        return Spelling(written, sequences=[classes])

    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        """Make clips for scoring, and name the characters that the model cannot write."""
        clips = Clips(
            utterances, corpora.cache(options), self.input_format, self.vocabulary, self.normaliser
        )
        warn_of_unwritable(self.vocabulary.missing(clips.texts_in_use))
        return clips

    def unlabelled_clip(self, samples: Floats) -> Clip:
        """Normalise audio at ``sample_rate``."""
        return Clip(id="", samples=self.input_format.prepare(samples), labels=[], seconds=0)

    def onnx_model(self) -> OnnxModel:
        """Give the transformers model, with the normalisation before it."""
        return onnx.onnx_model(self, self.hf_model, self.input_format)

    def run_model(self, clips: Sequence[Clip]) -> CtcOutput:
        """Give the clips' log-probabilities and CTC losses."""
        batch = self.to_device(collate(clips))
        log_probs, lengths = self.model(batch.waves, batch.lengths)
        blank = self.vocabulary.blank
        losses = ctc_losses(log_probs, lengths, batch.labels, batch.label_lengths, blank)
        return CtcOutput(log_probs, lengths, losses)


@torch.no_grad()
def _copy_into_wider_head(old: nn.Linear, new: nn.Linear, old_vocabulary: Vocabulary) -> None:
    """Keep the old classes' rows, and start each new class as the mean of the old letters.

    An average letter never wins, so transcripts start out unchanged.
    """
    letters = [number for number, text in enumerate(old_vocabulary.class_texts) if text.strip()]
    for new_rows, old_rows in ((new.weight, old.weight), (new.bias, old.bias)):
        new_rows[:] = old_rows[letters].mean(0)
        new_rows[: len(old_rows)] = old_rows

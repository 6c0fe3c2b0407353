"""The ``wav2vec2`` recipe: from a corpus and a pretrained model to a ``Recipe``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from halfstep.data.corpus.records import Utterance
from halfstep.data.features import batch_waveform
from halfstep.engine.loss import Loss, LossFunction
from halfstep.engine.recipe import Recipe
from halfstep.models.wav2vec2.model import PackedCtcModel
from halfstep.ops.ctc import ctc_losses
from halfstep.precision.formats import strict_fp32
from halfstep.recipes.common import (
    corpora,
    fine_tuning,
    hf_checkpoints,
    hugging_face,
    mms,
    normalising,
)
from halfstep.recipes.common.forgetting.check import validation_with_check
from halfstep.recipes.common.hugging_face import HfConfig
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.spec import RecipeSpec, ReplayParts
from halfstep.recipes.wav2vec2 import heads
from halfstep.recipes.wav2vec2.clips import Batch, Clips, InputFormat, collate
from halfstep.recipes.wav2vec2.fixed_shapes import PaddedBatch, fixed_shapes
from halfstep.recipes.wav2vec2.forgetting_scores import Wav2Vec2Scorer
from halfstep.recipes.wav2vec2.options import Wav2Vec2Options
from halfstep.recipes.wav2vec2.recogniser import NAME, Wav2Vec2Recogniser, load_extractor
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary
from halfstep.runtime.cuda.fixed_shapes import FixShapes

DEFAULT_MODEL = Path("facebook/wav2vec2-base-960h")

_LR = 7e-5
_LORA_LR = 6e-4


def defaults(options: Wav2Vec2Options) -> Wav2Vec2Options:
    """Fill in ``--from``."""
    return replace(options, start_from=options.start_from or DEFAULT_MODEL)


def accepts_pretrained(config: HfConfig) -> bool:
    """Tell whether a transformers model is wav2vec2 or a relative with its feature encoder."""
    has_ctc_class = type(config) in hugging_face.import_transformers().MODEL_FOR_CTC_MAPPING
    return has_ctc_class and hasattr(config, "conv_stride")


def loss(model: nn.Module, batch: Batch | PaddedBatch, blank: int, normalise: bool = True) -> Loss:
    """Give the CTC loss, summed over the batch, with the number of labels.

    ``normalise`` is for waveforms that are augmented here. The loader has seen to the others.
    """
    waves = batch.waves
    if batch.perturbations is not None:
        with strict_fp32(waves.device):
            waves = batch_waveform.perturb(waves, batch.perturbations, batch.samples, normalise)
    log_probs, lengths = model(waves, batch.lengths, tuple(batch.masks.values()))
    losses = ctc_losses(log_probs, lengths, batch.labels, batch.label_lengths, blank)
    return Loss(losses.sum(), count=batch.label_count)


def build(options: Wav2Vec2Options) -> Recipe:
    """Make all that a run trains with, from the model in ``--from`` or the run's own."""
    corpus, dev = corpora.for_training(options, may_trust=True)
    origin = Origin.for_training(options, NAME)
    recogniser = Wav2Vec2Recogniser(origin, options)
    recogniser.normaliser = normalising.for_training(
        options, corpus.utterances, recogniser.normaliser, origin.is_resumed
    )

    cache = corpora.cache(options)
    train = Clips(
        corpus.utterances,
        cache,
        recogniser.input_format,
        recogniser.vocabulary,
        recogniser.normaliser,
    )
    train.augments = not options.no_augment
    train.augments_on_device = batch_waveform.suits(options.device)
    train.leave_out_untrainable()
    corpora.require_usable(train, corpus)
    recogniser.extend_head(train.spelling)
    train.vocabulary = recogniser.vocabulary
    if not origin.is_resumed:
        recogniser.lora_rank = fine_tuning.lora_rank(options)
    valid = recogniser.clips(dev.utterances, options)
    left_out = corpora.report_left_out((corpus, dev), train, valid, options)

    recogniser.build_model(options.device)
    validation = validation_with_check(
        Wav2Vec2Scorer(recogniser),
        valid,
        options,
        is_resumed=origin.is_resumed,
        is_narrow=options.narrow,
    )
    run_size = fine_tuning.default_run_size(
        train.total_seconds,
        options.device,
        # A new head emits blanks for hundreds of steps.
        cpu_hours=0.8 if recogniser.came_with_head else 8,
        gpu_hours=60,
        batch_seconds_at_an_hour=9,
    )
    return fine_tuning.make_recipe(
        recogniser.model,
        optimizer=_make_optimizer(recogniser, options),
        loss=_loss_of(recogniser),
        fixed_shapes=_fixed_shapes_of(recogniser),
        data=train.as_examples(collate),
        validation=validation,
        run_size=run_size,
        has_blank=True,
        files=recogniser.files() | left_out,
    )


def check(utterances: Sequence[Utterance], options: Wav2Vec2Options) -> Clips:
    """Give the clips that a run would train on, with the problems of the rest."""
    assert options.start_from is not None
    origin = Origin.of(options.start_from, NAME)
    config = hf_checkpoints.load_config(origin.name)
    input_format = InputFormat.of(config, load_extractor(origin.name, config))
    language = None
    languages = None if origin.run else mms.Languages.of(origin.name, config)
    if languages and options.language:
        language = languages.find(options.language)
        config.vocab_size = languages.classes[language] if language else config.vocab_size
    vocabulary = None if options.new_head else heads.read_vocabulary(origin, config, language)
    normaliser = normalising.for_training(
        options, utterances, origin.normaliser(), is_resumed=False
    )
    clips = Clips(
        utterances, corpora.cache(options), input_format, vocabulary or Vocabulary(), normaliser
    )
    clips.leave_out_untrainable()
    return clips


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss without its corpus."""
    recogniser = Wav2Vec2Recogniser.create(run, Wav2Vec2Options(device=str(device)))
    return ReplayParts(recogniser.model.train(), _loss_of(recogniser))


def _fixed_shapes_of(recogniser: Wav2Vec2Recogniser) -> FixShapes | None:
    """Give ``fixed_shapes`` if the model takes them. If not, tell a GPU's user what that costs."""
    if isinstance(recogniser.model, PackedCtcModel):
        return fixed_shapes
    fine_tuning.warn_of_no_graphs(recogniser.hf_model)
    return None


def _loss_of(recogniser: Wav2Vec2Recogniser) -> LossFunction:
    blank = recogniser.vocabulary.blank
    return partial(loss, blank=blank, normalise=recogniser.input_format.normalises)


def _make_optimizer(
    recogniser: Wav2Vec2Recogniser, options: Wav2Vec2Options
) -> torch.optim.Optimizer:
    """Make the optimizer, in which the head learns faster than the rest, and never slower."""
    default_lr = _LORA_LR if recogniser.lora_rank else _LR
    lr = options.lr or default_lr
    head_lr = fine_tuning.head_lr(lr)
    head = list(recogniser.hf_model.lm_head.parameters())
    return fine_tuning.make_optimizer(recogniser.model, lr, head=head, head_lr=head_lr)


SPEC = RecipeSpec(
    options=Wav2Vec2Options,
    build=build,
    loaded=Wav2Vec2Recogniser,
    defaults=defaults,
    on_gpus=fine_tuning.GPU_DEFAULTS,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    accepts_pretrained=accepts_pretrained,
    for_replay=for_replay,
)

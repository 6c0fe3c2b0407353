"""The ``pretrained`` recipe: from a corpus and any transformers recogniser to a ``Recipe``."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from halfstep.data.corpus.records import Utterance
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.ops.multi_head import without_cudnn
from halfstep.recipes.common import corpora, fine_tuning, normalising
from halfstep.recipes.common.forgetting.check import validation_with_check
from halfstep.recipes.common.hugging_face import HfConfig, HfModel
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.pretrained import kinds, loss_check, untrained
from halfstep.recipes.pretrained.batches import Batch, SeparateClips
from halfstep.recipes.pretrained.clips import Clips
from halfstep.recipes.pretrained.fast_conformer import use_lean_attention
from halfstep.recipes.pretrained.forgetting_scores import AnyScorer
from halfstep.recipes.pretrained.kind import Kind
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.recipes.pretrained.recogniser import NAME, AnyRecogniser, make_kind
from halfstep.recipes.spec import RecipeSpec, ReplayParts
from halfstep.runtime import placement
from halfstep.runtime.cuda.fixed_shapes import FixShapes
from halfstep.runtime.system.console import say, warn

DEFAULT_MODEL = Path("nvidia/parakeet-ctc-0.6b")

_MOST_WEIGHTS_TRAINED_WHOLE = 300_000_000
_ADAPTERS_LR = 1e-3


def defaults(options: PretrainedOptions) -> PretrainedOptions:
    """Fill in ``--from``."""
    return replace(options, start_from=options.start_from or DEFAULT_MODEL)


def accepts_pretrained(config: HfConfig) -> bool:
    """Tell whether a transformers model is of one of the kinds."""
    return kinds.kind_of(config) is not None


def loss(model: HfModel, batch: Batch | SeparateClips, kind: Kind) -> Loss:
    """Give the loss summed over the batch, with the number of labels."""
    parts = batch.batches if isinstance(batch, SeparateClips) else [batch]
    with without_cudnn():
        totals = [kind.losses(model, part).sum() for part in parts]
    counts = [part.label_lengths.sum() for part in parts]
    return Loss(sum(totals[1:], totals[0]), count=sum(counts[1:], counts[0]))


def build(options: PretrainedOptions) -> Recipe:
    """Make all that a run trains with, from the model in ``--from`` or the run's own."""
    corpus, dev = corpora.for_training(options, may_trust=True)
    origin = Origin.for_training(options, NAME)
    recogniser = AnyRecogniser.of(origin, options)
    kind = recogniser.kind
    scorer = AnyScorer(recogniser)
    train = _training_clips(corpus.utterances, kind, origin, options)
    recogniser.normaliser = train.normaliser
    corpora.require_usable(train, corpus)
    if not origin.is_resumed:
        recogniser.has_new_classes = kind.fit_head(recogniser.hf_model)
        placement.place(recogniser.hf_model, options.device)
        _check_loss(recogniser, train, options)
        _choose_method(recogniser, options)
        if untrained.is_untrained(recogniser.hf_model):
            _prepare_untrained(recogniser, options)
    train.augments = not options.no_augment
    valid = recogniser.clips(dev.utterances, options)
    left_out = corpora.report_left_out((corpus, dev), train, valid, options)

    recogniser.build_model(options.device)
    use_lean_attention(recogniser.model)
    validation = validation_with_check(
        scorer, valid, options, is_resumed=origin.is_resumed, is_narrow=options.narrow
    )
    run_size = fine_tuning.default_run_size(
        train.total_seconds,
        options.device,
        # A new head emits blanks for hundreds of steps.
        cpu_hours=0.8 if kind.came_with_head else 8,
        gpu_hours=30,
        batch_seconds_at_an_hour=24,
    )
    collate: Callable[[Any], Any] = kind.collate
    if recogniser.runs_alone:
        collate = partial(SeparateClips.of, collate=kind.collate)
    return fine_tuning.make_recipe(
        recogniser.model,
        optimizer=_make_optimizer(recogniser, options),
        loss=partial(loss, kind=kind),
        fixed_shapes=_fixed_shapes_of(recogniser),
        data=train.as_examples(collate),
        validation=validation,
        run_size=run_size,
        has_blank=not kind.writes_freely,
        files=recogniser.files() | left_out,
    )


def check(utterances: Sequence[Utterance], options: PretrainedOptions) -> Clips:
    """Give the clips that a run would train on, with the problems of the rest."""
    assert options.start_from is not None
    origin = Origin.of(options.start_from, NAME)
    kind = make_kind(origin, options)
    return _training_clips(utterances, kind, origin, options)


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss without its corpus."""
    recogniser = AnyRecogniser.create(run, PretrainedOptions(device=str(device)))
    use_lean_attention(recogniser.model)
    return ReplayParts(recogniser.model.train(), partial(loss, kind=recogniser.kind))


def _training_clips(
    utterances: Sequence[Utterance], kind: Kind, origin: Origin, options: PretrainedOptions
) -> Clips:
    """Make the clips to train on. In a new run, the kind first takes what they decide."""
    stored = kind.adjust(origin.normaliser())
    normaliser = normalising.for_training(options, utterances, stored, origin.is_resumed)
    clips = Clips(utterances, corpora.cache(options), kind, normaliser)
    if not origin.is_resumed and len(clips):
        if normaliser.is_on:
            lowered = "They are all in capitals, so they are lowered. "
            is_lowered = clips.is_lowered and kind.style.case == "both"
            say(
                f"Transcripts are learnt {kind.describe_texts()}, as the model's tokenizer has "
                f"them. {lowered if is_lowered else ''}--no-normalise leaves them as they are."
            )
        kind.fit_to(clips, normaliser)
    clips.leave_out_untrainable()
    return clips


def _check_loss(recogniser: AnyRecogniser, train: Clips, options: PretrainedOptions) -> None:
    """Check the loss on a few clips, and decide whether clips may share a padded batch."""
    clips = loss_check.sample(train)
    loss_check.check(recogniser.kind, recogniser.hf_model, clips)
    is_sensitive_to_padding = recogniser.is_sensitive_to_padding(clips)
    recogniser.runs_alone = is_sensitive_to_padding and not options.keep_padding
    if recogniser.runs_alone:
        say(
            "Padding changes this model's output, so each clip is run by itself. --keep-padding "
            "is faster, above all on a GPU."
        )
    elif is_sensitive_to_padding:
        warn("Padding changes this model's output, and is kept as --keep-padding asks.")


def _choose_method(recogniser: AnyRecogniser, options: PretrainedOptions) -> None:
    """Decide what is trained, and say so."""
    kind = recogniser.kind
    model = recogniser.hf_model
    weights = sum(weight.numel() for weight in model.parameters())
    is_open = not (options.full or options.lora or options.lora_rank)
    subject = f"This {kind.name} model has {weights / 1e6:,.1f} million weights."
    if is_open and kind.own_adapters(model):
        recogniser.method = "adapters"
        say(f"{subject} Its adapters and its head are trained. --full or --lora trains more.")
        return
    if is_open and (kind.prefers_lora or weights > _MOST_WEIGHTS_TRAINED_WHOLE):
        options = replace(options, lora=True)
    recogniser.lora_rank = fine_tuning.lora_rank(options)
    if recogniser.lora_rank:
        recogniser.method = "lora"
        recogniser.lora_targets = tuple(kind.lora_targets(model))
        other = " --full trains all weights." if is_open else ""
        say(f"{subject} It is trained with LoRA of rank {recogniser.lora_rank}.{other}")
    else:
        recogniser.lora_targets = ()
        say(f"{subject} It is trained whole.{' --lora takes less memory.' if is_open else ''}")


def _prepare_untrained(recogniser: AnyRecogniser, options: PretrainedOptions) -> None:
    """Say what a model with random weights needs, and see that it can hear the audio."""
    model = recogniser.hf_model
    advice = [] if options.lr else ["an --lr such as 3e-3"]
    if recogniser.method != "full":
        advice.append("--full")
    if advice:
        say(f"Its weights look untrained. Such a model learns faster with {' and '.join(advice)}.")
    if recogniser.method != "full" or options.freeze:
        return
    # An update moves a bias by about the learning rate, which must not drown the signal beside it.
    gain = untrained.subsampling_gain(model)
    if 0 < gain < _peak_lr(recogniser, options):
        untrained.rescale_subsampling(model)
        say(
            f"Its untrained subsampling shrinks the features to {gain:.0e} of their size, which "
            "the first update would drown, so those convolutions are scaled up. With --freeze or "
            "--lora they stay as they are."
        )


def _peak_lr(recogniser: AnyRecogniser, options: PretrainedOptions) -> float:
    kind = recogniser.kind
    default_lrs = {"full": kind.lr, "lora": kind.lora_lr, "adapters": _ADAPTERS_LR}
    return options.lr or default_lrs[recogniser.method]


def _make_optimizer(recogniser: AnyRecogniser, options: PretrainedOptions) -> torch.optim.Optimizer:
    """Make the optimizer, in which a head with new classes learns faster than the rest."""
    kind = recogniser.kind
    lr = _peak_lr(recogniser, options)
    head_lr = fine_tuning.head_lr(lr) if recogniser.has_new_classes else lr
    head = [weight for weight in kind.head(recogniser.hf_model) if weight.requires_grad]
    return fine_tuning.make_optimizer(recogniser.model, lr, head=head, head_lr=head_lr)


def _fixed_shapes_of(recogniser: AnyRecogniser) -> FixShapes | None:
    """Give ``fixed_shapes`` if the model takes them. If not, tell a GPU's user what that costs."""
    if recogniser.kind.is_recordable and not recogniser.runs_alone:
        return recogniser.kind.fixed_shapes
    fine_tuning.warn_of_no_graphs(recogniser.hf_model)
    return None


SPEC = RecipeSpec(
    options=PretrainedOptions,
    build=build,
    loaded=AnyRecogniser,
    defaults=defaults,
    on_gpus=fine_tuning.GPU_DEFAULTS,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    accepts_pretrained=accepts_pretrained,
    for_replay=for_replay,
)

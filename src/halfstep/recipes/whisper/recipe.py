"""The ``whisper`` recipe: from a corpus and a pretrained model to a ``Recipe``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from halfstep.data.batching.loader import Examples
from halfstep.data.corpus.records import Utterance
from halfstep.data.features import batch_waveform
from halfstep.data.text.normaliser import Normaliser
from halfstep.engine.loss import Loss, LossFunction
from halfstep.engine.recipe import Recipe
from halfstep.models.whisper import Whisper, find_sinks
from halfstep.ops.cross_entropy import IGNORED, summed_cross_entropy
from halfstep.recipes.common import corpora, fine_tuning, normalising
from halfstep.recipes.common.forgetting.check import validation_with_check
from halfstep.recipes.common.hugging_face import HfConfig
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.spec import RecipeSpec, ReplayParts
from halfstep.recipes.store.config import RunConfig
from halfstep.recipes.whisper import languages
from halfstep.recipes.whisper.clips import Batch, Clips, collate
from halfstep.recipes.whisper.forgetting_scores import WhisperScorer
from halfstep.recipes.whisper.input_format import load_input_format
from halfstep.recipes.whisper.inputs import Inputs, exact_inputs, fixed_shapes
from halfstep.recipes.whisper.keeping import distillation, teacher
from halfstep.recipes.whisper.keeping.mixture import Mixture
from halfstep.recipes.whisper.keeping.store import TeacherFolder
from halfstep.recipes.whisper.options import WhisperOptions
from halfstep.recipes.whisper.recogniser import NAME, WhisperRecogniser
from halfstep.runtime import placement
from halfstep.runtime.cuda.fixed_shapes import FixShapes
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say

DEFAULT_MODELS = {"cpu": Path("openai/whisper-tiny"), "cuda": Path("openai/whisper-small")}

_LR_TIMES_WIDTH = 0.018
_NARROW_LR_TIMES_WIDTH = 0.024
_LORA_LR = 1e-3
_DECODER_LR_FACTOR = 0.75
"""The decoder is a language model too, which would soon know only the data's words."""


class _Training(NamedTuple):
    """The fields of a ``Recipe`` that ``--narrow`` decides."""

    examples: Examples
    loss: LossFunction
    fixed_shapes: FixShapes
    files: dict[str, bytes]


def defaults(options: WhisperOptions) -> WhisperOptions:
    """Fill in ``--from``, with a size that suits the device."""
    device_type = hardware.pick_device(options.device).type
    default_model = DEFAULT_MODELS.get(device_type, DEFAULT_MODELS["cpu"])
    return replace(options, start_from=options.start_from or default_model)


def accepts_pretrained(config: HfConfig) -> bool:
    """Tell whether a transformers model is a Whisper."""
    return bool(config.model_type == "whisper")


def loss(model: Whisper, batch: Batch | Inputs, prompt: Sequence[int]) -> Loss:
    """Give the cross-entropy of the texts' tokens after the prompt, with their number.

    It is a sum, so that each token weighs the same however a step is split into micro-batches.
    """
    inputs = batch if isinstance(batch, Inputs) else exact_inputs(model, batch, prompt)
    tokens = torch.cat([inputs.prompt.expand(len(inputs.labels), -1), inputs.labels], dim=1)
    logits = model(inputs.log_mels(), tokens[:, :-1], inputs.scored, inputs.draws)
    targets = tokens[:, 1:].flatten()[inputs.scored].masked_fill(inputs.is_filler, IGNORED)
    return Loss(summed_cross_entropy(logits, targets), count=(~inputs.is_filler).sum())


def build(options: WhisperOptions) -> Recipe:
    """Make all that a run trains with, from the model in ``--from`` or the run's own."""
    if options.narrow and options.replay:
        raise UsageError("--narrow trains on the data alone, so leave out either it or --replay.")
    corpus, dev = corpora.for_training(options, may_trust=True)
    origin = Origin.for_training(options, NAME)
    recogniser = WhisperRecogniser(origin, options)
    recogniser.normaliser = _normaliser(origin, options, corpus.utterances)
    is_narrow = _is_narrow(recogniser, options, origin.is_resumed)

    train = recogniser.training_clips(corpus.utterances, options, recogniser.normaliser)
    valid = recogniser.training_clips(dev.utterances, options, recogniser.normaliser)
    left_out = corpora.report_left_out((corpus, dev), train, valid, options)
    if train.is_lowered:
        say("The transcripts are all in capitals, which Whisper never writes, so they are lowered.")

    if not origin.is_resumed:
        placement.place(recogniser.hf_model, options.device)
        recogniser.lora_rank = fine_tuning.lora_rank(options)
        recogniser.sinks = find_sinks(recogniser.hf_model)
    recogniser.languages = languages.choose_languages(
        recogniser.prompt,
        train,
        valid,
        is_resumed=origin.is_resumed,
        earlier=recogniser.languages,
        detect=lambda: recogniser.language_of_clips(train, range(len(train))),
    )
    languages.choose_tasks(recogniser.prompt, train, valid, is_resumed=origin.is_resumed)
    recogniser.allow_tokens_of(train)
    if options.keep_empty:
        recogniser.allow_no_text()

    run_size = fine_tuning.default_run_size(
        train.total_seconds,
        options.device,
        cpu_hours=0.8 if is_narrow else 1.6,
        gpu_hours=15,
        batch_seconds_at_an_hour=24 if is_narrow else 18,
    )
    if is_narrow:
        recogniser.build_model(options.device)
        training = _on_clips(recogniser, train, options)
    else:
        epochs = options.epochs or run_size.epochs
        training = _on_windows(recogniser, train, valid, options, origin, epochs)
    if options.whole_window:
        recogniser.model.silence_samples = None
    validation = validation_with_check(
        WhisperScorer(recogniser),
        valid,
        options,
        is_resumed=origin.is_resumed,
        is_narrow=is_narrow,
    )
    return fine_tuning.make_recipe(
        recogniser.model,
        optimizer=_optimizer(recogniser, options, is_narrow),
        loss=training.loss,
        fixed_shapes=training.fixed_shapes,
        data=training.examples,
        validation=validation,
        run_size=run_size,
        has_blank=False,
        files=training.files | recogniser.files() | left_out,
    )


def _is_narrow(recogniser: WhisperRecogniser, options: WhisperOptions, is_resumed: bool) -> bool:
    """Tell whether the run trains on its clips alone, as every run of halfstep 0.1.0 did."""
    if is_resumed:
        if options.replay and not recogniser.teacher_digests:
            raise UsageError(
                "This run trains on its data alone, and cannot take --replay now. Start a new one."
            )
        return not recogniser.teacher_digests
    if options.narrow or options.replay or recogniser.input_format.timestamps:
        return options.narrow
    say(
        "This model has no timestamp tokens, so it does not come from OpenAI's, and is trained on "
        "the clips alone. --replay mixes in what it should not forget."
    )
    return True


def _on_clips(recogniser: WhisperRecogniser, train: Clips, options: WhisperOptions) -> _Training:
    """Train on each clip alone, with its transcript as it is."""
    on_device = batch_waveform.suits(options.device)
    train.augments = not options.no_augment
    train.augments_on_device = on_device
    collate_clips = partial(collate, input_format=recogniser.input_format, on_device=on_device)
    examples = train.as_examples(collate_clips)
    if train.language_tokens:
        examples.identity += str([train.language_tokens[language] for language in train.languages])
    if train.task_tokens:
        examples.identity += str([train.task_tokens[task] for task in train.tasks])
    prompt = recogniser.training_prompt()
    return _Training(
        examples, partial(loss, prompt=prompt), partial(fixed_shapes, prompt=prompt), {}
    )


def _on_windows(
    recogniser: WhisperRecogniser,
    train: Clips,
    valid: Clips,
    options: WhisperOptions,
    origin: Origin,
    epochs: int,
) -> _Training:
    """Build the model beside its teacher, and train it so that it keeps what it could do."""
    folder = TeacherFolder(origin.run if origin.is_resumed else None, recogniser.teacher_digests)
    its_teacher = teacher.build_with_model(recogniser, folder, options.device)
    mixture = Mixture(recogniser, its_teacher.model, folder, options, origin.is_resumed)
    examples = mixture.examples(train, epochs)
    mixture.style_labels(valid)
    return _Training(
        examples=examples,
        loss=partial(distillation.loss, teacher=its_teacher),
        fixed_shapes=distillation.fixed_shapes,
        files=folder.new_files,
    )


def _optimizer(
    recogniser: WhisperRecogniser, options: WhisperOptions, is_narrow: bool
) -> torch.optim.Optimizer:
    model = recogniser.model
    times_width = _NARROW_LR_TIMES_WIDTH if is_narrow else _LR_TIMES_WIDTH
    lr = options.lr or (_LORA_LR if recogniser.lora_rank else times_width / model.config.d_model)
    if is_narrow:
        return fine_tuning.make_optimizer(model, lr)
    decoder = [weight for weight in model.model.decoder.parameters() if weight.requires_grad]
    return fine_tuning.make_optimizer(model, lr, head=decoder, head_lr=_DECODER_LR_FACTOR * lr)


def check(utterances: Sequence[Utterance], options: WhisperOptions) -> Clips:
    """Give the clips that a run would train on, with the problems of the rest."""
    assert options.start_from is not None
    origin = Origin.of(options.start_from, NAME)
    normaliser = _normaliser(origin, options, utterances)
    input_format = load_input_format(origin.name)
    clips = Clips(utterances, corpora.cache(options), input_format, normaliser, options.keep_empty)
    clips.leave_out_too_long()
    return clips


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss without its corpus."""
    recogniser = WhisperRecogniser(Origin.of_run(run), WhisperOptions(device=str(device)))
    loss_function: LossFunction = partial(loss, prompt=recogniser.training_prompt())
    if recogniser.teacher_digests:
        folder = TeacherFolder(run, recogniser.teacher_digests)
        its_teacher = teacher.build_with_model(recogniser, folder, str(device))
        loss_function = partial(distillation.loss, teacher=its_teacher)
    else:
        recogniser.build_model(str(device))
    if RunConfig.read(run).options_as(WhisperOptions).whole_window:
        recogniser.model.silence_samples = None
    return ReplayParts(recogniser.model.train(), loss_function)


def _normaliser(
    origin: Origin, options: WhisperOptions, utterances: Sequence[Utterance]
) -> Normaliser:
    """Choose the run's normaliser, which here only scores: Whisper learns texts as written."""
    fate = "are learnt as they are written, but not scored"
    return normalising.for_training(
        options, utterances, origin.normaliser(), origin.is_resumed, fate
    )


SPEC = RecipeSpec(
    options=WhisperOptions,
    build=build,
    loaded=WhisperRecogniser,
    defaults=defaults,
    on_gpus=fine_tuning.GPU_DEFAULTS,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    accepts_pretrained=accepts_pretrained,
    for_replay=for_replay,
)

"""The ``whisper`` recipe: from a corpus and a pretrained model to a ``Recipe``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from halfstep.data.corpus.records import Utterance
from halfstep.data.features import batch_waveform
from halfstep.data.text.normaliser import Normaliser
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.models.whisper import Whisper, find_sinks
from halfstep.ops.cross_entropy import IGNORED, summed_cross_entropy
from halfstep.recipes.common import corpora, fine_tuning, normalising, recogniser_scores
from halfstep.recipes.common.forgetting.check import with_forgetting_check
from halfstep.recipes.common.hugging_face import HfConfig
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.spec import GpuDefaults, RecipeSpec, ReplayParts
from halfstep.recipes.store.config import RunConfig
from halfstep.recipes.whisper.clips import Batch, Clips, collate
from halfstep.recipes.whisper.examiner import WhisperExaminer
from halfstep.recipes.whisper.inputs import Inputs, exact_inputs, fixed_shapes
from halfstep.recipes.whisper.languages import ListedLanguages
from halfstep.recipes.whisper.options import WhisperOptions
from halfstep.recipes.whisper.processor import load_input_format
from halfstep.recipes.whisper.recogniser import NAME, WhisperRecogniser
from halfstep.runtime import placement
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say

DEFAULT_MODELS = {"cpu": Path("openai/whisper-tiny"), "cuda": Path("openai/whisper-small")}

_LR_TIMES_WIDTH = 0.024
_LORA_LR = 1e-3
_LANGUAGE_DETECTION_CLIPS = 12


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
    corpus, dev = corpora.for_training(options)
    origin = Origin.for_training(options, NAME)
    recogniser = WhisperRecogniser(origin, options)
    recogniser.normaliser = _normaliser(origin, options, corpus.utterances)

    cache = corpora.cache(options)
    train = Clips(corpus.utterances, cache, recogniser.input_format, recogniser.normaliser)
    valid = Clips(dev.utterances, cache, recogniser.input_format, recogniser.normaliser)
    train.leave_out(train.too_long())
    valid.leave_out(valid.too_long())
    left_out = corpora.report_left_out((corpus, dev), train, valid, options)
    if train.is_lowered:
        say("The transcripts are all in capitals, which Whisper never writes, so they are lowered.")

    if not origin.is_resumed:
        placement.place(recogniser.hf_model, options.device)
        recogniser.lora_rank = fine_tuning.lora_rank(options)
        recogniser.sinks = find_sinks(recogniser.hf_model)
    _choose_languages(recogniser, train, valid, origin.is_resumed)
    recogniser.allow_tokens_of(train.texts_in_use)
    train.augments = not options.no_augment  # only here, so that detection gets clean audio
    on_device = batch_waveform.suits(options.device)
    train.augments_on_device = on_device

    recogniser.build_model(options.device)
    if options.whole_window:
        recogniser.model.silence_samples = None
    width = recogniser.hf_model.config.d_model
    default_lr = _LORA_LR if recogniser.lora_rank else _LR_TIMES_WIDTH / width
    validation = with_forgetting_check(
        recogniser_scores.validation(recogniser, valid),
        WhisperExaminer(recogniser),
        valid,
        options,
        is_resumed=origin.is_resumed,
        is_narrow=options.narrow,
    )
    run_size = fine_tuning.default_run_size(
        sum(train.seconds), options.device, cpu_hours=0.8, gpu_hours=15, batch_seconds_at_an_hour=24
    )
    prompt = recogniser.training_prompt()
    collate_clips = partial(collate, input_format=recogniser.input_format, on_device=on_device)
    examples = train.as_examples(collate_clips)
    if train.language_tokens:
        tokens = [train.language_tokens[language] for language in train.languages]
        examples.identity += str(tokens)
    return Recipe(
        model=recogniser.model.train(),
        optimizer=fine_tuning.make_optimizer(recogniser.model, options.lr or default_lr),
        loss=partial(loss, prompt=prompt),
        fixed_shapes=partial(fixed_shapes, prompt=prompt),
        data=examples,
        evaluate=validation.evaluate,
        illustrate=validation.illustrate,
        objective=validation.objective,
        protected=validation.protected,
        batch_seconds=run_size.batch_seconds,
        epochs=run_size.epochs,
        clip_norm=1.0,
        scores_first=True,
        files=recogniser.files() | left_out,
    )


def check(utterances: Sequence[Utterance], options: WhisperOptions) -> Clips:
    """Give the clips that a run would train on, with the problems of the rest."""
    assert options.start_from is not None
    origin = Origin.of(options.start_from, NAME)
    normaliser = _normaliser(origin, options, utterances)
    clips = Clips(utterances, corpora.cache(options), load_input_format(origin.name), normaliser)
    clips.leave_out(clips.too_long())
    return clips


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss without its corpus."""
    recogniser = WhisperRecogniser.create(run, WhisperOptions(device=str(device)))
    if RunConfig.read(run).options_as(WhisperOptions).whole_window:
        recogniser.model.silence_samples = None
    return ReplayParts(recogniser.model.train(), partial(loss, prompt=recogniser.training_prompt()))


def _normaliser(
    origin: Origin, options: WhisperOptions, utterances: Sequence[Utterance]
) -> Normaliser:
    """Choose the run's normaliser, which here only scores: Whisper learns texts as written."""
    fate = "are learnt as they are written, but not scored"
    return normalising.for_training(
        options, utterances, origin.normaliser(), origin.is_resumed, fate
    )


def _choose_languages(
    recogniser: WhisperRecogniser, train: Clips, valid: Clips, is_resumed: bool
) -> None:
    """Set the run's one language, or else give each training clip its own."""
    prompt = recogniser.prompt
    listed = ListedLanguages.of(train.languages, prompt)
    codes = [code for code, _ in listed.known.most_common()]
    earlier_languages = recogniser.languages
    recogniser.languages = []
    if recogniser.is_language_given:
        listed.warn_if_overridden(str(prompt.language), by="--language")
        return

    if len(codes) > 1:
        listed.say_used()
        prompt.use(None)
        recogniser.languages = codes
        for language in set(train.languages):
            code = prompt.code_of(language) or codes[0]
            train.language_tokens[language] = prompt.language_tokens[code]
    elif is_resumed and prompt.language:
        listed.warn_if_overridden(prompt.language, by="this run, as it began,")
        if codes and codes != [prompt.language]:
            return
    elif codes:
        listed.say_used()
        prompt.use(codes[0])
    elif is_resumed:  # on other data than its several languages, with no weights yet to detect by
        prompt.use(earlier_languages[0])
    elif prompt.lacks_language:
        _detect_language(recogniser, train)
    listed.warn_of_the_rest(f"they are trained as '{prompt.language or codes[0]}'")
    recogniser.use_listed_languages(valid)


def _detect_language(recogniser: WhisperRecogniser, train: Clips) -> None:
    """Set the prompt's language from a few clips that are spread over the training set."""
    indices = np.unique(np.linspace(0, len(train) - 1, _LANGUAGE_DETECTION_CLIPS).astype(int))
    clips = (train[index].samples for index in indices)
    language = recogniser.detect_language((len(clip), recogniser.encode([clip])) for clip in clips)
    recogniser.prompt.use(language)


SPEC = RecipeSpec(
    options=WhisperOptions,
    build=build,
    loaded=WhisperRecogniser,
    defaults=defaults,
    on_gpus=GpuDefaults(busy_seconds=160, least_updates=3000),
    stores_lr=True,
    handles_start_from=True,
    check=check,
    accepts_pretrained=accepts_pretrained,
    for_replay=for_replay,
)

"""Preparing a VITS's training clips, and settling the parts of the voice that they decide."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from halfstep.checkpoint.codec import Tensors
from halfstep.data.corpus.records import Utterance
from halfstep.data.text import languages
from halfstep.data.text.piper_symbols import PiperSymbols
from halfstep.data.text.symbols import Symbols
from halfstep.models.hifigan import discriminators
from halfstep.recipes.common import corpora, from_scratch, reading_text
from halfstep.recipes.common.from_scratch import TrainingPlan
from halfstep.recipes.store import saved
from halfstep.recipes.vits import bandwidth, presets, speakers, stages
from halfstep.recipes.vits.clips import Clips
from halfstep.recipes.vits.description import Description, piper_mels
from halfstep.recipes.vits.options import VitsOptions
from halfstep.recipes.vits.piper import sources
from halfstep.recipes.vits.stages import Stage, Training
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say, warn

_NAME = "vits"
_MAX_SYMBOLS_SHOWN = 60
_SHORT_RUN_NOISE_SCALE = 0.333
"""A short run leaves the prior too wide, and speech that is drawn from all of it is slurred."""
_UNTRAINED_IN_STAGE: dict[Stage, tuple[str, ...]] = {
    Stage.POSTERIOR: ("enc_q.", "discriminators."),
    Stage.WARM_UP: ("discriminators.",),
    Stage.JOINT: (),
}
"""The parts that a run has not finished fitting, if it has stopped in that stage."""


class Source(NamedTuple):
    """The voice in ``--from``."""

    description: Description
    weights: Tensors
    """Only of the parts that it has trained."""
    training: Training | None
    """How it was trained, if that was by halfstep."""

    def has(self, part: str) -> bool:
        """Tell whether it has the weights of a module."""
        return any(name.startswith(f"{part}.") for name in self.weights)


class Prepared(NamedTuple):
    """What a run's model is made from."""

    clips: Clips
    """The training clips, which carry the voice's final description."""
    training: Training
    source: Source | None
    """The voice in ``--from``, when the run is new."""
    speaker_names: list[str]
    """Those that a new run is for, even if that is only one."""


def with_defaults(options: VitsOptions) -> VitsOptions:
    """Fill in ``--preset``, unless the sizes are those of the voice in ``--from``."""
    if options.start_from:
        return options
    return saved.with_preset(options)


def plan_for(options: VitsOptions) -> TrainingPlan:
    """Give the default length, batch size and learning rate."""
    if options.start_from:
        return _fine_tuning(options).plan
    return presets.PRESETS[from_scratch.preset_name(options)].plan


def _fine_tuning(options: VitsOptions) -> presets.FineTuning:
    is_on_a_gpu = hardware.pick_device(options.device).type == "cuda"
    return presets.FINE_TUNING_ON_A_GPU if is_on_a_gpu else presets.FINE_TUNING_ON_A_CPU


def prepare(utterances: Sequence[Utterance], options: VitsOptions) -> Prepared:
    """Prepare the clips of a run that is new, starts from another voice, or is resumed."""
    if saved.is_resumed(options):
        return _resumed(utterances, options)

    source = None
    if options.start_from:
        source = _read_source(options.start_from, options)
        description, training = _for_fine_tuning(source, options)
    else:
        preset = presets.PRESETS[from_scratch.preset_name(options)]
        description = Description(
            config=preset.config,
            front_end=PiperSymbols.of_letters("en"),
            mels=piper_mels(options.sample_rate or preset.sample_rate, preset.config.hop),
        )
        training = preset.training
    front_end = _front_end(description.front_end, utterances, options)
    description = replace(description, front_end=front_end)
    bandwidth.say_if_unlike_the_voice(utterances, description.mels.sample_rate)

    clips = Clips(utterances, corpora.cache(options), description, training.slice_frames)
    spellings = [clips.spellings[row] for row in clips.rows]
    added = front_end.missing(spellings)
    if source and added:
        say(f"The voice gets {len(added)} new symbol(s): {' '.join(added[:_MAX_SYMBOLS_SHOWN])}")
    if source and not _reads_alike(source.description.front_end, front_end.extended(spellings)):
        training = replace(training, keeps_text_encoder=False)
    names = clips.speaker_names()
    if options.single_speaker and len(names) > 1:
        names = []
    if source:
        description = _with_delivery(description, training)
    clips.description = speakers.with_speakers(description.extended(spellings), names)
    clips.leave_out_unknown_speakers()
    _say_speakers(description.speakers, names)
    return Prepared(clips, training, source, names)


def _resumed(utterances: Sequence[Utterance], options: VitsOptions) -> Prepared:
    """Prepare the clips of a resumed run, whose voice may gain symbols and nothing else."""
    run = options.out
    assert run is not None
    description = Description.read(run)
    training = Training.read(run)
    clips = Clips(utterances, corpora.cache(options), description, training.slice_frames)
    remedy = f"A new run with --from {run} learns them."

    names = clips.speaker_names()
    if len(description.speakers) > 1:
        strangers = set(names).difference(description.speakers)
        if strangers:
            warn(f"A resume adds no speakers, so {len(strangers):,} are left out. {remedy}")
    elif len(names) > 1 and not options.single_speaker:
        warn(f"A resume adds no speakers, so these {len(names):,} train one voice. {remedy}")
    clips.leave_out_unknown_speakers()

    spellings = [clips.spellings[row] for row in clips.rows]
    added = description.front_end.missing(spellings)
    if added and training.keeps_text_encoder:
        shown = " ".join(added[:_MAX_SYMBOLS_SHOWN])
        warn(f"This run's text encoder is frozen, and cannot learn the symbols {shown}. {remedy}")
    clips.description = description.extended(spellings)
    return Prepared(clips, training, None, list(description.speakers))


def _read_source(path: Path, options: VitsOptions) -> Source:
    if sources.is_source(path):
        saved.refuse_flags_set_by_source(options)
        voice = sources.read(path)
        for note in voice.notes:
            say(note)
        return Source(voice.description, voice.weights, None)

    _, stored = saved.starting_point(options, _NAME)
    assert stored is not None
    has_training = (stored.folder / stages.FILE).is_file()
    weights = dict(stored.weights)
    stage = Stage(int(weights.pop("stage", Stage.JOINT)))
    untrained = _UNTRAINED_IN_STAGE[stage]
    return Source(
        description=Description.read(stored.folder),
        weights={name: x for name, x in weights.items() if not name.startswith(untrained)},
        training=Training.read(stored.folder) if has_training else None,
    )


def _for_fine_tuning(source: Source, options: VitsOptions) -> tuple[Description, Training]:
    """Choose the parts that the voice lacks, and the stages in which they are made up for."""
    fine_tuning = _fine_tuning(options)
    description = source.description
    training = fine_tuning.training
    if source.has("discriminators"):
        own = source.training or Training(discriminators=discriminators.VITS)
        training = replace(
            training,
            discriminators=own.discriminators,
            slice_frames=own.slice_frames,
            warm_up_steps=0,
        )
    else:
        say("The voice has no discriminators, so its decoder is frozen until new ones warm up.")
    if source.has("enc_q"):
        return description, replace(training, posterior_steps=0)

    say("The voice has no posterior encoder, so one is first fitted to its own speech.")
    config = replace(
        description.config,
        posterior_layers=fine_tuning.posterior_layers,
        posterior_width=description.config.width,
        posterior_input="logs",
    )
    return replace(description, config=config), training


def _with_delivery(description: Description, training: Training) -> Description:
    """Choose the noise and the pace with which a fine-tuned voice speaks by default."""
    if training.keeps_text_encoder:
        say("The voice keeps its rhythm, and learns the new speaker's sound.")
        noise_scale = min(description.noise_scale, _SHORT_RUN_NOISE_SCALE)
        return replace(description, noise_scale=noise_scale)
    # The durations are learnt anew. With a voice's own low noise, they would come out too short.
    return replace(
        description,
        length_scale=Description.length_scale,
        duration_noise=Description.duration_noise,
    )


def _front_end(
    start: PiperSymbols, utterances: Sequence[Utterance], options: VitsOptions
) -> PiperSymbols:
    """Settle the language, and choose letters or phonemes. Known symbols keep their ids."""
    espeak = start.espeak or options.phonemes == "espeak"
    own_language = languages.code(start.language) or start.language
    rules = Symbols(language=own_language, normalise=start.normalise, espeak=espeak)
    rules = reading_text.settle(rules, utterances, options)
    language = rules.language
    is_own_language = bool(options.start_from) and languages.code(language) == own_language
    if is_own_language and not options.language:
        language = start.language  # to the letter: espeak-ng's en and en-us give other phonemes
    elif espeak and language == "en" and not options.language:
        language = "en-us"
    if is_own_language and start.espeak and language != start.language:
        warn(
            f"The voice knows the phonemes of {start.language}, and must learn those of "
            f"{language}, which takes longer. Leave out --language to keep its own."
        )
    if espeak:
        say(f"Reading the phonemes of espeak-ng's voice {language}. --language chooses another.")
    if espeak and not options.start_from:
        start = PiperSymbols.of_phonemes(language)
    return replace(
        start, language=language, espeak=espeak, normalise=rules.normalise, version=rules.version
    )


def _reads_alike(old: PiperSymbols, new: PiperSymbols) -> bool:
    """Tell whether a text encoder has nothing to learn: no language, and no symbol."""
    return (old.language, old.espeak, old.ids) == (new.language, new.espeak, new.ids)


def _say_speakers(old: Sequence[str], names: Sequence[str]) -> None:
    if len(names) > 1:
        say(f"The voice gets {len(names):,} speakers. --single-speaker makes one of them all.")
    if len(old) < 2:
        return
    dropped = set(old).difference(names)
    if len(names) < 2 and len(dropped) == len(old):
        say(f"Its {len(old):,} speakers become one, which starts from their mean.")
    elif dropped:
        say(
            f"{len(dropped):,} of its {len(old):,} speakers are not in the corpus, and are dropped."
        )

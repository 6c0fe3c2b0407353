"""The flags that halfstep applies to whatever a recipe has built. This imports no torch."""

import copy
import dataclasses
import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, get_type_hints

from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import Flags, flag

ScheduleName = Literal["wsd", "cosine", "linear", "inverse-sqrt", "constant"]
OptimizerName = Literal["adamw", "muon", "adafactor", "sgd"]

NOISE_SHARE = 0.5
REVERB_SHARE = 0.4
NOISE_SNR = (5.0, 20.0)

_SETTING: dict[str, Any] = {"group": "settings", "gives_way": True}

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_UNIT = r"d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?"
_AMOUNT = re.compile(rf"(\d{{1,9}}(?:\.\d+)?)\s*({_UNIT})\s*")
_CLOCK = re.compile(r"(?:(\d{1,5})-)?(\d{1,5}):([0-5]\d):([0-5]\d)")


@dataclass(frozen=True, kw_only=True)
class Settings(Flags):
    """A base of ``RunOptions``. ``None`` leaves a setting as the recipe has it.

    A subclass that defines one of these names makes it its own, and halfstep then leaves that
    setting alone. So halfstep reads them only through ``Settings.of``.
    """

    optimizer: OptimizerName | None = flag(
        None,
        help="Replace the recipe's optimizer. A resume cannot change it.",
        on_resume="fixed",
        **_SETTING,
    )
    weight_decay: float | None = flag(
        None,
        help="The weight decay of the parameters that the recipe decays. A resume changes it only "
        "with --accept-changes.",
        at_least=0,
        at_most=1000,
        **_SETTING,
    )
    schedule: ScheduleName | None = flag(
        None,
        help="The learning rate after the warm-up. wsd holds it, and lets it fall over the last "
        "60% of the run. A resume changes it only with --accept-changes.",
        **_SETTING,
    )
    warmup: float | None = flag(
        None,
        help="The steps over which the learning rate rises, or under 1 their share of the run. A "
        "resume changes it only with --accept-changes.",
        at_least=0,
        metavar="STEPS",
        **_SETTING,
    )
    clip_norm: float | None = flag(
        None,
        help="The largest norm of the gradient. 0 turns clipping off. A resume changes it only "
        "with --accept-changes.",
        at_least=0,
        **_SETTING,
    )
    dropout: float | None = flag(
        None,
        help="The rate of the model's dropout layers. A resume changes it only with "
        "--accept-changes.",
        at_least=0,
        **_SETTING,
    )
    freeze: tuple[str, ...] = flag(
        (),
        help="Do not train these modules or parameters, such as 'blocks.[0-3]' or '*.bias'. A "
        "resume cannot change it.",
        on_resume="fixed",
        metavar="PATTERN...",
        **_SETTING,
    )
    ema: float | None = flag(
        None,
        help="Validate and keep a moving average of the weights, with this decay: 0.999 if none is "
        "given. A resume changes it only with --accept-changes.",
        at_least=0,
        metavar="[DECAY]",
        when_bare="0.999",
        **_SETTING,
    )
    noise: tuple[Path, ...] = flag(
        (),
        help="For recognisers and speaker encoders: add the recordings in these folders to the "
        "training audio. A resume takes other recordings only with --accept-changes.",
        metavar="DIR...",
        **_SETTING,
    )
    noise_snr: tuple[float, ...] = flag(
        (),
        help="The range of the signal-to-noise ratio, by default 5 to 20 dB. A resume changes it "
        "only with --accept-changes.",
        at_least=-100,
        at_most=100,
        metavar="LOW HIGH",
        **_SETTING,
    )
    noise_share: float | None = flag(
        None,
        help=f"The share of clips that get noise, by default {NOISE_SHARE}. A resume changes it "
        "only with --accept-changes.",
        at_least=0,
        at_most=1,
        **_SETTING,
    )
    reverb: tuple[Path, ...] = flag(
        (),
        help="As --noise, with room impulse responses to convolve the training audio with.",
        metavar="DIR...",
        **_SETTING,
    )
    reverb_share: float | None = flag(
        None,
        help=f"As --noise-share, for --reverb. By default {REVERB_SHARE}.",
        at_least=0,
        at_most=1,
        **_SETTING,
    )
    time_limit: str | None = flag(
        None,
        help="Train for as many steps as fit into this time, such as 2h or 1h30m. The first steps "
        "are timed, and the result is stored as --steps. A resume with another limit times again.",
        on_resume="remembered",
        metavar="TIME",
        **_SETTING,
    )
    keep_checkpoints: int | None = flag(
        None,
        help="How many of the newest checkpoints to keep, by default 5. The best one stays too, "
        "and one to roll back to. A resume may change it.",
        on_resume="remembered",
        above=0,
        **_SETTING,
    )
    tracker: Literal["wandb", "mlflow", "none"] | None = flag(
        None,
        help="Also log to Weights & Biases or MLflow. A resume continues the same run there, and "
        "may change the tracker.",
        on_resume="remembered",
        **_SETTING,
    )

    @staticmethod
    def of(options: "Settings") -> "Settings":
        """Give the settings among a run's options, without those that its recipe has taken over."""
        names = names_in(type(options))
        return Settings(**{name: getattr(options, name) for name in names})

    def check(self) -> None:
        """Refuse what the flags' own bounds cannot."""
        for spelling, value in (("--dropout", self.dropout), ("--ema", self.ema)):
            if value is not None and value >= 1:
                raise UsageError(f"{spelling} must be less than 1, not {value:g}.")
        if self.warmup is not None and self.warmup > 1 and self.warmup % 1:
            raise UsageError(
                f"--warmup takes whole steps, or a share of the run under 1, not {self.warmup:g}."
            )
        if len(self.noise_snr) > 2:
            raise UsageError("--noise-snr takes the lowest and the highest ratio, as in: 5 20")
        if not self.noise and (self.noise_snr or self.noise_share is not None):
            raise UsageError("--noise-snr and --noise-share describe --noise, which is not given.")
        if not self.reverb and self.reverb_share is not None:
            raise UsageError("--reverb-share describes --reverb, which is not given.")
        if self.time_limit is not None:
            seconds_in(self.time_limit)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__dataclass_fields__" in vars(cls):  # slots=True makes a finished class again
            return
        for field in dataclasses.fields(Settings):
            _give_way(cls, field.name)


def names_in(options_class: type[Settings]) -> list[str]:
    """Name the settings that are halfstep's to apply for a recipe with these options."""
    declarations = flags.declared(options_class)
    return [name for name, declaration in declarations.items() if declaration.gives_way]


def names_taken_by(options_class: type[Settings]) -> set[str]:
    """Name the settings that a recipe with these options has made its own."""
    return flags.declared(Settings).keys() - names_in(options_class)


def seconds_in(time_limit: str) -> float:
    """Read a time such as ``2h``, ``1h30m``, or Slurm's ``1-12:00:00``."""
    text = time_limit.strip().lower()
    clock = _CLOCK.fullmatch(text)
    seconds = 0.0
    if clock:
        amounts = zip(clock.groups(default="0"), _UNIT_SECONDS.values(), strict=True)
        seconds = sum(int(amount) * unit for amount, unit in amounts)
    elif not _AMOUNT.sub("", text):
        parts = _AMOUNT.findall(text)
        seconds = sum(float(amount) * _UNIT_SECONDS[unit[0]] for amount, unit in parts)
    if not seconds:
        raise UsageError(
            f"--time-limit takes a time such as 2h, 90m, 1h30m or 02:00:00, not '{time_limit}'."
        )
    return seconds


def _give_way(subclass: type, name: str) -> None:
    """Keep a setting's field from hiding a method or a mixin's field, in a future dataclass."""
    for owner in subclass.__mro__:
        is_annotated = name in inspect.get_annotations(owner)
        if owner is not Settings and (is_annotated or name in vars(owner)):
            break
    else:
        return
    value = vars(owner).get(name)
    if owner is subclass and (is_annotated or isinstance(value, dataclasses.Field)):
        return
    own_field = vars(owner).get("__dataclass_fields__", {}).get(name) if is_annotated else None
    inherited = subclass.__dataclass_fields__[name]  # type: ignore[attr-defined]
    if own_field is inherited:
        return
    if own_field is None:
        subclass.__annotations__[name] = ClassVar[Any]
        setattr(subclass, name, value)
    else:
        subclass.__annotations__[name] = get_type_hints(owner)[name]
        setattr(subclass, name, copy.copy(own_field))

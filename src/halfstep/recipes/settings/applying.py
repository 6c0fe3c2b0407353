"""Changing a built ``Recipe`` as the settings say, and reading off those that are left to it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn

from halfstep.checkpoint.store import KEEP_LAST
from halfstep.engine import settings as setting_flags
from halfstep.engine.options import RunOptions
from halfstep.engine.plan import RunPlan
from halfstep.engine.recipe import Recipe, warm_hold_decay
from halfstep.engine.settings import Settings
from halfstep.optim import schedules
from halfstep.optim.schedules import Schedule
from halfstep.recipes.settings import acoustics, dropout, freezing, optimizer
from halfstep.recipes.spec import RecipeSpec
from halfstep.recipes.store.config import RunConfig
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say, warn

OptionsT = TypeVar("OptionsT", bound=RunOptions)


def refuse_early(name: str, spec: RecipeSpec[Any], settings: Settings) -> None:
    """Refuse the settings that a recipe cannot take, as far as that shows without building it."""
    if settings.dropout is not None and not spec.has_dropout:
        raise UsageError(f"{name} has no dropout layer that --dropout may set. Leave it out.")
    acoustics.refuse_early(name, spec, settings)


def apply(recipe: Recipe, options: RunOptions) -> None:
    """Change the model, the optimizers, the schedule and the data. Without flags it does not."""
    settings = Settings.of(options)
    frozen = apply_to_model(recipe.model, settings)
    if frozen:
        freezing.take_out_of(recipe.optimizer, frozen)
    if settings.optimizer or settings.weight_decay is not None:
        recipe.optimizer = _each(
            recipe.optimizer, lambda one: _optimizer(one, recipe.model, settings, options.lr)
        )
    if settings.weight_decay is not None:
        optimizer.hold(recipe.optimizer, ["weight_decay", "decays_vectors"])
    if settings.schedule or settings.warmup is not None:
        recipe.schedule = _each(recipe.schedule, lambda one: _schedule(_named(one), settings))
    if settings.clip_norm is not None:
        recipe.clip_norm = settings.clip_norm or None
    acoustics.apply(recipe, options)


def apply_to_model(model: nn.Module, settings: Settings) -> set[Tensor]:
    """Apply the settings that change a forward or backward pass, and give what is frozen."""
    if settings.dropout is not None:
        dropout.set_rate(model, settings.dropout)
    return freezing.freeze(model, settings.freeze) if settings.freeze else set()


def without(options: OptionsT) -> OptionsT:
    """Reset the settings, for a recipe that is built only to use its trained model."""
    declarations = flags.declared(Settings)
    names = setting_flags.names_in(type(options))
    return replace(options, **{name: declarations[name].default for name in names})


def _optimizer(own: Any, model: nn.Module, settings: Settings, given_lr: float | None) -> Any:
    if settings.optimizer:
        own_name = optimizer.name_of(own)
        own = optimizer.replaced(own, settings.optimizer, model)
        if not given_lr and not optimizer.takes_same_lr(own_name, settings.optimizer):
            warn(
                f"The recipe's learning rate is meant for {own_name}, and may not suit "
                f"{settings.optimizer}. Give one with --lr."
            )
    if settings.weight_decay is not None:
        optimizer.set_weight_decay(own, settings.weight_decay)
    return own


def _named(schedule: object) -> Schedule | None:
    """Give a schedule as one whose shape and warm-up are known, unless it is a bare function."""
    if schedule is warm_hold_decay:
        return schedules.DEFAULT
    return schedule if isinstance(schedule, Schedule) else None


def _schedule(own: Schedule | None, settings: Settings) -> Schedule:
    if own:
        warmup = own.warmup if settings.warmup is None else settings.warmup
        if settings.schedule == "inverse-sqrt" and settings.warmup is None:
            warmup = warmup or None  # it sets the pace: without one, 100 steps end at a tenth
        if settings.schedule:
            own = replace(own, name=settings.schedule, after_warmup=None)
        return replace(own, warmup=warmup)
    if not settings.schedule:
        raise UsageError(
            "The recipe has a schedule of its own, whose warm-up --warmup cannot change. Give "
            "--schedule too, which replaces it."
        )
    return Schedule(settings.schedule, warmup=settings.warmup)


def warn_of_long_warmup(settings: Settings, total_steps: int) -> None:
    """Say so if the learning rate never gets to its peak."""
    if settings.warmup and settings.warmup > total_steps:
        warn(
            f"--warmup {settings.warmup:g} is longer than the run's {total_steps:,} steps, so the "
            "learning rate never reaches its peak."
        )


def say_changes(options: RunOptions, earlier: RunConfig) -> None:
    """Name the settings that a resume changes, since the config will have only the new values."""
    before = Settings.of(earlier.options_as(type(options)))
    for name, value in flags.changed(Settings.of(options)).items():
        declaration = flags.declared(Settings)[name]
        old = earlier.defaults.get(name, getattr(before, name))
        if declaration.on_resume == "guarded" and not declaration.repeats and value != old:
            was = "not given" if old is None else old
            say(f"{declaration.spelling} was {was}, and is {value} from here on.")


def defaults_in_use(
    spec: RecipeSpec[Any], recipe: Recipe, options: RunOptions, plan: RunPlan
) -> dict[str, Any]:
    """Give the value in use of each setting that no flag has set, by field name.

    It is a list if layers differ, and a dict if optimizers do.
    """

    def warmup_of(schedule: object) -> float | None:
        named = _named(schedule)
        return round(named.warmup_steps(plan.total_steps), 3) if named else None

    def schedule_name(schedule: object) -> str:
        named = _named(schedule)
        return named.name if named else "the recipe's own"

    settings = Settings.of(options)
    values = {
        "optimizer": _described(recipe.optimizer, optimizer.name_of),
        "weight_decay": _described(recipe.optimizer, optimizer.weight_decays),
        "schedule": _described(recipe.schedule, schedule_name),
        "warmup": _described(recipe.schedule, warmup_of),
        "clip_norm": _described(recipe.clip_norm, lambda norm: norm or 0.0),
        "dropout": _described(recipe.model, dropout.rates) if spec.has_dropout else None,
        "keep_checkpoints": KEEP_LAST,
    }
    if settings.noise:
        values["noise_snr"] = setting_flags.NOISE_SNR
        values["noise_share"] = setting_flags.NOISE_SHARE
    if settings.reverb:
        values["reverb_share"] = setting_flags.REVERB_SHARE
    own_names = setting_flags.names_in(type(options))
    values = {name: value for name, value in values.items() if name in own_names}
    values["lr"] = _described(recipe.optimizer, _lr_of)
    values["validate_every_steps"] = plan.validate_every_steps
    return {
        name: value
        for name, value in values.items()
        if value is not None and getattr(options, name) in (None, ())
    }


def _lr_of(one: Any) -> float | None:
    first_group: dict[str, Any] = next(iter(one.param_groups), {})
    lr = first_group.get("initial_lr", first_group.get("lr"))
    return None if lr is None else float(lr)


def _each(one_or_named: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(one_or_named, Mapping):
        return {name: change(one) for name, one in one_or_named.items()}
    return change(one_or_named)


def _described(one_or_named: Any, describe: Callable[[Any], Any]) -> Any:
    """Describe each, and give one value where all are the same."""

    def plainly(one: Any) -> Any:
        value = describe(one)
        is_short_list = isinstance(value, list) and len(value) < 2
        return next(iter(value), None) if is_short_list else value

    described = _each(one_or_named, plainly)
    if not isinstance(described, dict):
        return described
    first = next(iter(described.values()), None)
    return first if all(value == first for value in described.values()) else described

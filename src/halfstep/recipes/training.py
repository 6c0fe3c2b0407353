"""From a recipe's name and options to a finished run folder."""

import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from halfstep.checkpoint.store import BEST, CheckpointStore
from halfstep.engine.autotune.tuner import Tuning
from halfstep.engine.fit import fit
from halfstep.engine.options import RunOptions
from halfstep.engine.plan import plan_of, with_validation_on_a_gpu
from halfstep.engine.recipe import Recipe
from halfstep.engine.run.notices import NoticeLog
from halfstep.engine.settings import Settings
from halfstep.engine.step import optimizers
from halfstep.logs import journal
from halfstep.logs.trackers import tracking
from halfstep.recipes import building, data_changes, registry, user_recipes
from halfstep.recipes.common.options import LoraOptions, PresetOptions
from halfstep.recipes.common.ordering import HasOrigins
from halfstep.recipes.next_commands import next_commands
from halfstep.recipes.settings import applying, timing
from halfstep.recipes.store import config, saved, tunings
from halfstep.recipes.store.config import RunConfig, Timing
from halfstep.report import live, summary
from halfstep.report.html import page
from halfstep.runtime import flags, placement
from halfstep.runtime.errors import DoesNotFit, UsageError
from halfstep.runtime.system import console, files, hardware, memory
from halfstep.runtime.system.console import is_main_process, say
from halfstep.runtime.system.folder_lock import LOCK_FILE, FolderLock

_WRITTEN_BY_A_RUN = (journal.METRICS, journal.EVENTS, page.FILE, summary.FILE, tunings.FILE, BEST)


def train(
    name: str,
    options: RunOptions,
    given: Collection[str] | None = None,
    started: float | None = None,
) -> dict[str, float]:
    """Start the run in ``options.out`` or resume it, and give its best model's validation scores.

    Args:
        name: A built-in recipe's name, or ``my_file.py:name``.
        options: The run's options.
        given: The fields that the user set. By default, those that differ from their defaults.
        started: What ``--time-limit`` counts from, by ``time.monotonic``. By default now.
    """
    started = started or time.monotonic()
    out = options.out
    if out is None:
        raise UsageError("Say where the run goes, with --out FOLDER.")
    name = registry.canonical(name)
    changed = flags.changed(options)
    if given is None:
        given = changed.keys()
    options = registry.options_for(name, changed)
    for size in (options.memory_limit, options.cache_size):
        if size:
            memory.parse_bytes(size)  # a typo is refused now, not after the corpus has been read
    Settings.of(options).check()
    if (out / saved.WEIGHTS).exists():
        raise UsageError(f"{out} holds a model, not a run. Start from it with --from.")

    hardware.tune_process()
    notices = NoticeLog()
    with _locked(out), notices.listening():
        earlier = _config_to_resume(out)
        with notices.taking_notes():
            applying.refuse_early(name, registry.spec(name), Settings.of(options))
            if earlier:
                earlier.require_recipe(name)
                options = earlier.resumed_with(options, given)
                applying.say_changes(options, earlier)
            else:
                options = building.with_flags_of_source(name, options, given)
                options = building.with_preset_for_the_device(name, options)
            options = building.with_defaults(name, options)
        tracking.require(Settings.of(options).tracker)
        with _naming_flags_that_save_memory(options):
            built = _build(name, options, earlier, notices, started)
            return _train(name, built, out, earlier, notices)


@contextmanager
def _naming_flags_that_save_memory(options: RunOptions) -> Iterator[None]:
    """If memory runs out where no smaller micro-batch helps, say what this recipe offers."""
    try:
        with memory.explaining_shortage("outside of a training step"):
            yield
    except DoesNotFit as shortage:
        remedies = []
        if isinstance(options, LoraOptions) and not (options.lora or options.lora_rank):
            remedies.append("train only adapters with --lora")
        if isinstance(options, PresetOptions) and options.preset != "tiny":
            remedies.append("choose a smaller --preset")
        else:
            remedies.append("choose a smaller model")
        more = "Raise --memory-limit" if options.memory_limit else "Use a device with more memory"
        if options.shard != "model":
            more += ", divide the training state among several devices with --shard"
        else:
            more += ", give --shard more devices"
        remedy = f"{more}, or in a new run {' or '.join(remedies)}."
        raise DoesNotFit(shortage.cause, remedy) from shortage


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Keep other runs out of the folder. If it was made for nothing, remove it again."""
    if not is_main_process():
        yield
        return
    is_new = not out.exists()
    lock = FolderLock(out)
    try:
        yield
    finally:
        lock.release()
        if is_new and out.is_dir() and all(path.name == LOCK_FILE for path in out.iterdir()):
            (out / LOCK_FILE).unlink(missing_ok=True)
            out.rmdir()


def _config_to_resume(out: Path) -> RunConfig | None:
    """Give the config of the run in the folder, if that run has saved a checkpoint."""
    if CheckpointStore(out).steps():
        return RunConfig.read(out)
    if (out / config.FILE).exists():
        # A run that never saved may be replaced. Reading refuses anyone else's config.json.
        RunConfig.read(out)
    return None


class _Built(NamedTuple):
    """A run's recipe, with its options and the results of its ``--time-limit``."""

    recipe: Recipe
    options: RunOptions
    timing: Timing | None
    tuning: Tuning | None


def _build(
    name: str, options: RunOptions, earlier: RunConfig | None, notices: NoticeLog, started: float
) -> _Built:
    limit = Settings.of(options).time_limit
    timed = None
    tuning = None
    with ExitStack() as stack:
        if limit:
            stack.enter_context(console.without_repeats())  # the recipe may be built twice
            timed, tuning = timing.timing_for(
                name, options, limit, started=started, earlier=earlier
            )
            options = timing.limited(options, timed)
        with notices.taking_notes(), placement.for_training():
            return _Built(building.build(name, options), options, timed, tuning)


def _train(
    name: str, built: _Built, out: Path, earlier: RunConfig | None, notices: NoticeLog
) -> dict[str, float]:
    spec = registry.spec(name)
    recipe, options, timed, tuning = built
    if is_main_process() and not (out / config.FILE).exists():
        _refuse_to_replace(out, [*recipe.files, *_WRITTEN_BY_A_RUN])

    # The run stores its defaults, so that a release with other defaults resumes the same run.
    if earlier and not options.accept_changes:
        recipe.epochs = earlier.default_epochs
    batch_seconds = options.batch_seconds or recipe.batch_seconds
    options = replace(options, seed=options.seed or 0, batch_seconds=batch_seconds)
    if spec.stores_lr:
        first_optimizer, *_ = optimizers.by_name(recipe.optimizer).values()
        options = replace(options, lr=first_optimizer.defaults["lr"])

    news = data_changes.review(recipe, options, out, is_resumed=earlier is not None)
    if options.start_from and not earlier:
        say(f"Starting from {options.start_from}.")
    _say_plan(recipe, batch_seconds)
    if recipe.device.type == "cuda" and not earlier:
        options = with_validation_on_a_gpu(recipe, options)
    applying.warn_of_long_warmup(Settings.of(options), plan_of(recipe, options).total_steps)
    run_config = _config_of(name, options, recipe, out, timed)
    tracker = tracking.Tracking(Settings.of(options).tracker, out, is_resumed=earlier is not None)

    def on_start() -> None:
        _describe_run(run_config, options, recipe, earlier)
        tracker.start()

    with tracker:
        scores = fit(recipe, options, on_start, news, notices, on_step=tracker.check, tuning=tuning)
    if spec.finish and is_main_process():
        reported = notices.count
        spec.finish(replace(options, device=str(recipe.device)))
        if notices.count > reported:
            live.rewrite(out)
    for line in next_commands(spec, recipe, out):
        say(f"Next, try: {line}")
    return scores


def _refuse_to_replace(out: Path, names: list[str]) -> None:
    for name in names:
        path = out / name
        if path.is_dir() or (path.exists() and path.stat().st_size):
            raise UsageError(f"A new run would replace {path}. Give --out a folder of its own.")


def _say_plan(recipe: Recipe, batch_seconds: float) -> None:
    parameters = sum(p.numel() for p in recipe.model.parameters() if p.requires_grad)
    seconds = recipe.data.lengths
    size = f"{parameters / 1e6:.2f} M" if parameters >= 10_000 else f"{parameters:,}"
    dataset = recipe.data.dataset
    examples = dataset.examples_name if isinstance(dataset, HasOrigins) else "utterances"
    say(
        f"Training {size} parameters on {len(seconds):,} {examples} "
        f"({seconds.sum() / 3600:.2f} h), {batch_seconds:g} s of audio a step."
    )


def _config_of(
    name: str, options: RunOptions, recipe: Recipe, out: Path, timed: Timing | None
) -> RunConfig:
    """Make the run's config, before a checkpoint or a schedule can change what the recipe set."""
    run_config = RunConfig.of(out, name, options, recipe.epochs, hardware.describe(recipe.device))
    defaults = applying.defaults_in_use(
        registry.spec(name), recipe, options, plan_of(recipe, options)
    )
    return replace(run_config, defaults=defaults, timing=timed)


def _describe_run(
    run_config: RunConfig, options: RunOptions, recipe: Recipe, earlier: RunConfig | None
) -> None:
    """Write the run's config and the recipe's own files."""
    if not is_main_process():
        return
    out = run_config.folder
    if run_config.recipe not in registry.BUILT_IN:
        user_recipes.trust(run_config.recipe)
    try:
        # The config goes first: it marks the folder as a run's, whose other files may be replaced.
        digests = earlier.digests if earlier else config.digests_of(options)
        replace(run_config, digests=digests).write()
        for file, content in recipe.files.items():
            files.write_atomically(out / file, content)
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error.strerror}.") from None

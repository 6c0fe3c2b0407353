"""``halfstep train``: from a recipe's name and options to a finished run folder."""

from dataclasses import replace
from pathlib import Path

from halfstep.checkpoint.store import BEST, Store
from halfstep.engine.fit import fit
from halfstep.engine.options import Options
from halfstep.logs import journal
from halfstep.recipes import registry
from halfstep.recipes.store import config, saved, tunings
from halfstep.recipes.store.config import RunConfig
from halfstep.report import summary
from halfstep.report.html import page
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, hardware, memory
from halfstep.runtime.system.console import is_first_process, say

_WRITTEN = (journal.METRICS, journal.EVENTS, page.FILE, summary.FILE, tunings.FILE, BEST)


def train(name: str, options: Options) -> dict[str, float]:
    """Start the run, or go on with it. Returns the validation scores of its best model."""
    if (out := options.out) is None:
        raise UsageError("Say where the run goes, with --out FOLDER.")
    name = registry.canonical(name)
    for size in filter(None, (options.memory_limit, options.cache_size)):
        memory.parse_bytes(size)
    if (out / saved.WEIGHTS).exists():
        raise UsageError(f"{out} holds a model, not a run. Start from it with --from.")
    hardware.tune_process()
    is_new = not out.exists()
    lock = files.FolderLock(out) if is_first_process() else None
    try:
        before = RunConfig.read(out) if Store(out).steps() else None
        if before:
            options = before.continued_by(name, options)
        elif (out / config.FILE).exists():
            RunConfig.read(out)  # a run that never saved may be replaced, but nothing else
        if name not in registry.BUILT_IN and options.start_from and not options.preset:
            source = RunConfig.read(saved.home_of(options.start_from))
            options = replace(options, preset=source.options.preset)
        return _train(name, registry.with_defaults(name, options), out, before)
    finally:
        if lock:
            lock.release()
            if is_new and [path.name for path in out.iterdir()] == [".lock"]:
                (out / ".lock").unlink()
                out.rmdir()


def _refuse_to_replace(out: Path, names: list[str]) -> None:
    for path in (out / name for name in names):
        if path.is_dir() or (path.exists() and path.stat().st_size):
            raise UsageError(f"A new run would replace {path}. Give --out a folder of its own.")


def _train(name: str, options: Options, out: Path, before: RunConfig | None) -> dict[str, float]:
    recipe = registry.build(name, options)
    if is_first_process() and not (out / config.FILE).exists():
        _refuse_to_replace(out, [*recipe.files, *_WRITTEN])
    if before and not options.accept_changes:
        recipe.epochs = before.default_epochs
    batch_seconds = options.batch_seconds or recipe.batch_seconds
    options = replace(options, seed=options.seed or 0, batch_seconds=batch_seconds)
    if name in registry.BUILT_IN:  # what a user's recipe makes of a gap is not known here
        options = replace(options, lr=recipe.optimizer.defaults["lr"])

    def record() -> None:
        if is_first_process():
            registry.trust(name)
            try:
                # First, since it makes the folder a run's, whose other files may be replaced.
                RunConfig(name, options, recipe.epochs, hardware.describe(recipe.device)).write(out)
                for file, content in recipe.files.items():
                    files.write_atomically(out / file, content)
            except OSError as error:
                raise UsageError(f"Cannot write to {out}: {error.strerror}.") from None

    size = sum(p.numel() for p in recipe.model.parameters() if p.requires_grad)
    seconds = recipe.data.lengths
    if options.start_from and not before:
        say(f"Starting from {options.start_from}.")
    say(
        f"Training {size / 1e6:.2f} M parameters on {len(seconds):,} utterances "
        f"({seconds.sum() / 3600:.2f} h), {options.batch_seconds:g} s of audio a step."
    )
    scores = fit(recipe, options, record)
    if (
        name in registry.BUILT_IN
        and hasattr(registry.module(name), "finish")
        and is_first_process()
    ):
        registry.module(name).finish(replace(options, device=str(recipe.device)))
    return scores

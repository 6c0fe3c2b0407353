"""``make gpu-check``'s first part: each recipe against its peers, and against itself in tf32.

As many races as fit in the GPU's memory get ready at once, since that is mostly the host's work.
"""

import importlib.util
import statistics
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import torch
from gpu_outcome import Outcome
from race import Result, Setup, run_race_among
from race_entries import HALFSTEP, OTHER_PRECISION, WHOLE_WINDOW, Entry
from race_processes import ChildFailed, Processes
from timing import median_and_range

from halfstep.precision.formats import HALF_DTYPES
from halfstep.report.analysis.thresholds import MIN_SPEEDUP
from halfstep.runtime.errors import first_line
from halfstep.runtime.system.console import say, table

_NO_SLOWER = 1 / MIN_SPEEDUP
"""It allows for the noise of a timing."""
_HALF_IN_A_RECOGNISER = 1.3

_TURN_SECONDS = 60
_THREADS = "4"
"""For each process. With one for each core, those that start side by side would slow each other."""
_PACKAGES = {"Trainer": "accelerate"}
"""What a peer needs, unless that has the peer's name."""


@dataclass(frozen=True, kw_only=True)
class Contest:
    """A recipe's race on a GPU, with its targets for an H100."""

    entry: Entry
    over_peers: float | None = None
    """The speed over that of the fastest peer at its fastest precision."""
    half_over_tf32: float = _NO_SLOWER
    gigabytes: float
    """About what all of its runners take of the GPU's memory."""


_BASE = {"preset": "base"}
_LJ_SPEECH_LONGEST_SECONDS = 10

CONTESTS = {
    contest.entry.recipe: contest
    for contest in (
        Contest(
            entry=Entry(
                recipe="conformer",
                peers=("torchaudio", "speechbrain"),
                clips=64,
                batches=12,
                options=_BASE | {"units": "500"},
                peers_batch_by_seconds=True,
            ),
            over_peers=3,
            half_over_tf32=_HALF_IN_A_RECOGNISER,
            gigabytes=48,
        ),
        Contest(
            entry=Entry(
                recipe="tacotron2",
                peers=("torchaudio",),
                clips=48,
                batches=3,
                options=_BASE,
                peers_batch_by_seconds=True,
                longest_seconds=_LJ_SPEECH_LONGEST_SECONDS,
            ),
            over_peers=6,
            gigabytes=22,
        ),
        Contest(
            entry=Entry(
                recipe="wav2vec2",
                peers=("Trainer",),
                clips=16,
                batches=12,
                peers_batch_by_seconds=True,
            ),
            over_peers=2,
            half_over_tf32=_HALF_IN_A_RECOGNISER,
            gigabytes=36,
        ),
        Contest(
            entry=Entry(
                recipe="whisper",
                peers=("Trainer",),
                variants=(WHOLE_WINDOW,),
                clips=16,
                batches=8,
                options={"language": "en", "narrow": True},
            ),
            over_peers=2.5,
            half_over_tf32=_HALF_IN_A_RECOGNISER,
            gigabytes=66,
        ),
        Contest(
            entry=Entry(
                recipe="wavernn",
                peers=("torchaudio",),
                clips=32,
                batches=6,
                options=_BASE | {"mode": "raw"},
                longest_seconds=2,  # it trains on crops
            ),
            over_peers=1.5,
            gigabytes=14,
        ),
        Contest(
            entry=Entry(
                recipe="hifigan",
                peers=("speechbrain",),
                clips=16,
                batches=6,
                options=_BASE,
                longest_seconds=2,
            ),
            over_peers=1.4,
            gigabytes=24,
        ),
        Contest(
            entry=Entry(recipe="conformer-mmi", clips=32, batches=8, options=_BASE),
            half_over_tf32=_HALF_IN_A_RECOGNISER,
            gigabytes=22,
        ),
        Contest(
            entry=Entry(recipe="conformer-rnnt", clips=32, batches=8, options=_BASE),
            half_over_tf32=_HALF_IN_A_RECOGNISER,
            gigabytes=24,
        ),
        Contest(
            entry=Entry(
                recipe="tacotron",
                clips=32,
                batches=3,
                options=_BASE,
                longest_seconds=_LJ_SPEECH_LONGEST_SECONDS,
            ),
            gigabytes=10,
        ),
        Contest(
            entry=Entry(
                recipe="speaker-encoder",
                clips=64,
                batches=10,
                options=_BASE,
                longest_seconds=5,
                speakers=64,
            ),
            gigabytes=10,
        ),
    )
}
"""By recipe. Those that come first get the GPU first."""

NAMES = [
    *(f"race_{recipe}" for recipe, contest in CONTESTS.items() if contest.over_peers),
    *(f"half_{recipe}" for recipe in CONTESTS),
]
"""Of the checks: their part, an underscore, and the recipe."""

RUNNER_COLUMNS = (
    "recipe",
    "runner",
    "precision",
    "audio s/s",
    "ms a step",
    "peak GB; at the start",
    "s to start; to warm up",
    "waiting for data",
    "graphs; in the timing",
    "fast paths; events",
)


class DeviceMemory:
    """Lets races in as they fit, the earlier ones first. One that never would runs by itself."""

    def __init__(self, gigabytes: float, wanted: dict[str, float]) -> None:
        self._gigabytes = gigabytes
        self._waiting = dict(wanted)
        self._admitted: dict[str, float] = {}
        self._any_is_prepared = False
        self._changed = threading.Condition()
        self._admit()

    def let_the_first_prepare(self, name: str) -> None:
        """Hold a race that must wait anyway back, until one that need not has left it the cores."""
        with self._changed:
            self._changed.wait_for(lambda: name in self._admitted or self._any_is_prepared)

    @contextmanager
    def room_for(self, name: str) -> Iterator[None]:
        """Wait until the race is let in. It must call ``leave`` in any case."""
        with self._changed:
            self._any_is_prepared = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: name in self._admitted)
        yield

    def leave(self, name: str) -> None:
        """Give the race's memory, or its place in the queue, to the others."""
        with self._changed:
            self._waiting.pop(name, None)
            self._admitted.pop(name, None)
            self._admit()
            self._changed.notify_all()

    def _admit(self) -> None:
        for name, wanted in list(self._waiting.items()):
            if not self._admitted or sum(self._admitted.values()) + wanted <= self._gigabytes:
                self._admitted[name] = self._waiting.pop(name)


def run(
    names: Collection[str],
    setup: Setup,
    seconds: float,
    report: Callable[[str, Outcome], None],
) -> list[tuple[str, ...]]:
    """Run the checks with these of ``NAMES``, and report each as soon as its race has ended.

    Return a row of ``RUNNER_COLUMNS`` for each runner.
    """
    entries = {}
    for recipe in CONTESTS:
        entry = _entry(recipe, names, setup.device)
        if f"race_{recipe}" in names and not entry.peers:
            report(f"race_{recipe}", Outcome("skipped", _what_is_missing(recipe, setup.device)))
        if entry.peers or entry.variants:
            entries[recipe] = entry
    if not entries:
        return []

    is_gpu = setup.device == "cuda"
    free_gigabytes = torch.cuda.mem_get_info()[0] / 1e9 if is_gpu else 0
    memory = DeviceMemory(free_gigabytes, {name: CONTESTS[name].gigabytes for name in entries})
    processes = Processes({"OMP_NUM_THREADS": _THREADS} if is_gpu else {}, _TURN_SECONDS)
    is_late = threading.Event()

    def race(recipe: str) -> list[tuple[str, ...]]:
        entry = entries[recipe]
        memory.let_the_first_prepare(recipe)
        try:
            result = run_race_among(processes, entry, setup, memory.room_for(recipe))
        except Exception as error:
            if not isinstance(error, ChildFailed):
                traceback.print_exc()
            result = Result(entry, failures={HALFSTEP: first_line(error)})
        finally:
            memory.leave(recipe)
        rows = [runner_row(result, runner) for runner in result.epochs]
        if rows:
            say(f"After {processes.elapsed_seconds:.0f} s:\n{table([RUNNER_COLUMNS, *rows])}")
        for name, outcome in outcomes(result).items():
            if is_late.is_set() and outcome.result == "ERROR":
                finding = f"stopped after {seconds:.0f} s: run it by --only {name}"
                outcome = Outcome("UNFINISHED", finding)
            report(name, outcome)
        return rows

    with ThreadPoolExecutor(len(entries) if is_gpu else 1) as pool, closing(processes):
        futures = [pool.submit(race, recipe) for recipe in entries]
        wait(futures, timeout=seconds)
        is_late.set()
    return [row for future in futures for row in future.result()]


def _entry(recipe: str, names: Collection[str], device: str) -> Entry:
    """Give a recipe's entry, with the runners that the checks need and this Python has."""
    entry = CONTESTS[recipe].entry
    peers = []
    if f"race_{recipe}" in names:
        peers = [peer for peer in entry.peers if _is_available(peer, device)]
    variants = list(entry.variants) if peers else []
    if f"half_{recipe}" in names:
        variants.append(OTHER_PRECISION)
    entry = replace(entry, peers=peers, variants=variants)
    if device == "cuda":
        return entry
    tiny = {"preset": "tiny"} if "preset" in entry.options else {}
    options = {**entry.options, **tiny}
    return replace(entry, clips=4, batches=2, longest_seconds=2, speakers=2, options=options)


def _is_available(peer: str, device: str) -> bool:
    if device != "cuda" and peer != "Trainer":
        return False  # the others have no tiny size
    return importlib.util.find_spec(_PACKAGES.get(peer, peer)) is not None


def _what_is_missing(recipe: str, device: str) -> str:
    peer = CONTESTS[recipe].entry.peers[0]
    if device != "cuda" and peer != "Trainer":
        return "needs a GPU"
    return f"needs {_PACKAGES.get(peer, peer)}"


def outcomes(result: Result) -> dict[str, Outcome]:
    """Judge a race, for each check that it had the runners for."""
    entry = result.entry
    judged = {}
    if entry.peers:
        failure = _failure(result, [HALFSTEP, *entry.peers])
        judged[f"race_{entry.recipe}"] = failure or _against_peers(result)
    if OTHER_PRECISION in entry.variants:
        failure = _failure(result, [HALFSTEP, OTHER_PRECISION])
        judged[f"half_{entry.recipe}"] = failure or _half_against_tf32(result)
    return judged


def _failure(result: Result, runners: list[str]) -> Outcome | None:
    for runner in runners:
        if runner in result.failures:
            return Outcome("ERROR", result.failures[runner])
    return None


def _against_peers(result: Result) -> Outcome:
    fastest_peer = max(result.entry.peers, key=result.median_speed)
    speedups = result.speedups(HALFSTEP, over=fastest_peer)
    target = CONTESTS[result.entry.recipe].over_peers
    parts = [f"{median_and_range(speedups)} times {fastest_peer}, for a target of {target}"]
    if WHOLE_WINDOW in result.epochs:
        whole_window = result.speedups(WHOLE_WINDOW, over=fastest_peer)
        parts.append(f"{median_and_range(whole_window)} with --whole-window")
    elif WHOLE_WINDOW in result.failures:
        return Outcome("ERROR", f"{parts[0]}; {result.failures[WHOLE_WINDOW]}")
    parts.append(_speeds(result, [HALFSTEP, *result.entry.peers]))
    return _verdict(result, [HALFSTEP], statistics.median(speedups) >= target, parts)


def _half_against_tf32(result: Result) -> Outcome:
    runners = [HALFSTEP, OTHER_PRECISION]
    in_half = [name for name in runners if result.epochs[name][-1].precision in HALF_DTYPES]
    speeds = _speeds(result, runners)
    if len(in_half) != 1:
        return Outcome("FAIL", f"a runner has left its precision; {speeds}")
    [half] = in_half
    [full] = set(runners) - {half}
    speedups = result.speedups(half, over=full)
    target = CONTESTS[result.entry.recipe].half_over_tf32
    full_precision = result.epochs[full][-1].precision
    ratio = f"{median_and_range(speedups)} times {full_precision}, for a target of {target:.2g}"
    return _verdict(result, runners, statistics.median(speedups) >= target, [ratio, speeds])


def _verdict(result: Result, runners: list[str], is_fast_enough: bool, parts: list[str]) -> Outcome:
    skipped = sum(epoch.skipped_steps for runner in runners for epoch in result.epochs[runner])
    if skipped:
        return Outcome("FAIL", "; ".join([f"{skipped} timed step(s) were skipped", *parts]))
    return Outcome("pass" if is_fast_enough else "FAIL", "; ".join(parts))


def _speeds(result: Result, runners: list[str]) -> str:
    listed = []
    for runner in runners:
        precision = result.epochs[runner][-1].precision
        listed.append(f"{_shown(runner)} {result.median_speed(runner):.1f} in {precision}")
    return f"audio s/s: {', '.join(listed)}"


def _shown(runner: str) -> str:
    return HALFSTEP if runner == OTHER_PRECISION else runner


def runner_row(result: Result, runner: str) -> tuple[str, ...]:
    """Give all that was measured of a runner, as ``RUNNER_COLUMNS``."""
    epochs = result.epochs[runner]
    last = epochs[-1]
    start_up = result.start_ups[runner]
    step_seconds = statistics.median(epoch.seconds for epoch in epochs) / result.entry.batches
    peak_bytes = max(epoch.peak_bytes for epoch in epochs)
    cells = (
        result.entry.recipe,
        _shown(runner),
        last.precision,
        median_and_range(result.speeds(runner), ".1f"),
        f"{1000 * step_seconds:.1f}",
        f"{peak_bytes / 1e9:.1f}; {start_up.peak_bytes / 1e9:.1f}",
        f"{start_up.seconds:.0f}; {start_up.warm_up_seconds:.0f}",
    )
    if runner in result.entry.peers:
        return (*cells, "", "", "")

    waiting_share = statistics.median(epoch.waiting_share for epoch in epochs)
    timed_graphs = sum(epoch.graphs_recorded for epoch in epochs)
    notes = [", ".join(last.paths) or "none"]
    notes += [f"{count} of the kind '{kind}'" for kind, count in last.events.items()]
    return (*cells, f"{waiting_share:.0%}", f"{start_up.graphs}; {timed_graphs}", "; ".join(notes))

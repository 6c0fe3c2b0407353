"""``make bench``: every CPU benchmark, as one table. Run nothing beside it."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

import alignment
import collectives
import compiled_blocks
import engine_cost
import forgetting
import framework_cost
import from_shards
import growth
import kills
import large_corpus
import mismatches
import sampled_silence
import sharded_memory
import synthesis
import torch
import transducer_loss
import two_hosts
import word_boundaries
from race import Setup, run_race
from race_entries import ENTRIES
from time_to_accuracy import jobs
from time_to_accuracy import measure as time_to_accuracy
from timing import Row
from workloads import FINE_TUNING_RECIPES

from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say, table

MEASURES = {
    "time_to_accuracy": time_to_accuracy.measure,
    "compiled_blocks": compiled_blocks.speedups,
    "twins": synthesis.tacotron_speedup,
    "operator_calls": synthesis.operator_calls,
    "largest_batches": synthesis.largest_batches,
    "vocoding": synthesis.vocoding,
    "hifigan_vocoding": synthesis.hifigan_vocoding,
    "overhead": engine_cost.overhead,
    "integrations": framework_cost.overhead,
    "mmi_share": engine_cost.mmi_share,
    "transducer_loss": transducer_loss.measure,
    "rehearsal": engine_cost.rehearsal,
    "largest_batch": engine_cost.largest_batch,
    "two_processes": engine_cost.two_processes,
    "two_hosts": two_hosts.measure,
    "collectives": collectives.measure,
    "kills": kills.measure,
    "sharded_memory": sharded_memory.measure,
    "planning": engine_cost.planning,
    "mismatches": mismatches.swapped_transcripts,
    "forgetting": forgetting.gains_and_losses,
    "sampled_silence": sampled_silence.damage,
    "start_up": growth.start_up,
    "growth": growth.growth,
    "flat_memory": growth.flat_memory,
    "large_corpus": large_corpus.large_corpus,
    "shards": from_shards.speed,
    "aligned_segments": alignment.segments,
    "aligned_hours": alignment.hours,
    "word_boundaries": word_boundaries.errors,
}
"""The benchmarks other than the races against peers, by their names for ``--only``."""


def parse_arguments() -> argparse.Namespace:
    """Read the command line, with ``peers`` in ``--only`` replaced by the names of all races."""
    shared = Path(os.environ.get("HALFSTEP_SHARED", "../shared"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=("peers", *ENTRIES, *MEASURES),
        default=("peers", *MEASURES),
        help="the benchmarks to run; 'peers' means every recipe's race",
    )
    parser.add_argument("--an4", type=Path, default=shared / "data/an4", help="AN4's folder")
    parser.add_argument(
        "--corpora",
        type=Path,
        default=shared / "data",
        help="the folder with an4, kathleen and speechocean",
    )
    parser.add_argument(
        "--festvox-ru",
        type=Path,
        default=word_boundaries.INSTALLED,
        help="the voice's folder in Debian's package festvox-ru",
    )
    parser.add_argument(
        "--russian-run", type=Path, help="a model of that voice, or where to train one"
    )
    parser.add_argument(
        "--forgetting-runs", type=Path, help="where to keep that benchmark's models and figures"
    )
    parser.add_argument(
        "--jobs",
        nargs="+",
        choices=jobs.JOBS,
        default=list(jobs.JOBS),
        help="those of time_to_accuracy to run",
    )
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=compiled_blocks.CASES,
        default=list(compiled_blocks.CASES),
        help="those of compiled_blocks to run",
    )
    parser.add_argument("--curves", type=Path, help="where to keep their curves, logs and plot")
    parser.add_argument(
        "--peers-python",
        default=".venv-peers/bin/python",
        help="the Python that has torchaudio, SpeechBrain and ctc-segmentation",
    )
    parser.add_argument(
        "--torchaudio-python",
        default=".venv-torchaudio/bin/python",
        help="the Python in which torchaudio's compiled RNN-T loss loads",
    )
    parser.add_argument("--batches", type=int, help="in an epoch of a race; by default a few")
    parser.add_argument(
        "--rounds", type=int, default=3, help="timed epochs in a race, or passes of a loss"
    )
    arguments = parser.parse_args()

    names = []
    for name in arguments.only:
        names += list(ENTRIES) if name == "peers" else [name]
    arguments.only = names

    on_an4 = (*ENTRIES, "compiled_blocks", "start_up", "mismatches")
    needs_an4 = any(name in on_an4 for name in names)
    if needs_an4 and not arguments.an4.is_dir():
        parser.error(f"{arguments.an4} does not exist. Give AN4's folder with --an4.")
    on_corpora = ("aligned_", "forgetting", "sampled_", "time_to_")
    needs_corpora = any(name.startswith(on_corpora) for name in names)
    if needs_corpora and not (arguments.corpora / "kathleen").is_dir():
        parser.error(f"{arguments.corpora} lacks kathleen. Give its folder with --corpora.")
    return arguments


def measure(name: str, arguments: argparse.Namespace) -> list[Row]:
    """Run one benchmark or race, and return its rows."""
    if name in ENTRIES:
        entry = ENTRIES[name]
        if arguments.batches:
            entry = replace(entry, batches=arguments.batches)
        # The Trainer needs transformers, which is in halfstep's own environment.
        python = sys.executable if entry.recipe in FINE_TUNING_RECIPES else arguments.peers_python
        setup = Setup(arguments.an4, "cpu", arguments.rounds, python, counts_flops=True)
        return run_race(entry, setup).rows()
    if name == "time_to_accuracy":
        return MEASURES[name](arguments.jobs, arguments.corpora, arguments.curves)
    if name == "compiled_blocks":
        return MEASURES[name](arguments.an4, arguments.cases, arguments.rounds)
    if name == "operator_calls":
        return MEASURES[name](arguments.peers_python)
    if name == "transducer_loss":
        return MEASURES[name](arguments.torchaudio_python, arguments.rounds)
    if name == "mismatches":
        return MEASURES[name](arguments.an4.parent)
    if name == "start_up":
        return MEASURES[name](arguments.an4)
    if name == "aligned_segments":
        return MEASURES[name](arguments.corpora, arguments.peers_python)
    if name == "forgetting":
        return MEASURES[name](arguments.corpora, arguments.forgetting_runs)
    if name in ("aligned_hours", "sampled_silence"):
        return MEASURES[name](arguments.corpora)
    if name == "word_boundaries":
        return MEASURES[name](arguments.festvox_ru, arguments.russian_run)
    return MEASURES[name]()


def main() -> None:
    """Run the chosen benchmarks, and print the machine and the table."""
    arguments = parse_arguments()
    hardware.tune_process()
    rows = [Row("measure", "median (range)")]
    for name in arguments.only:
        say(f"Measuring: {name}")
        rows += measure(name, arguments)
    machine = hardware.describe(torch.device("cpu"))
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    print(table(rows))


if __name__ == "__main__":
    main()

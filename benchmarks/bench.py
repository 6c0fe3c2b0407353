"""``make bench``: every CPU benchmark, as one table. Run nothing beside it."""

import argparse
import os
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import engine
import growth
import synthesis
import torch
from against_peers import ENTRIES
from race import Track, race

from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say, table

MEASURES = (
    {
        name: getattr(synthesis, name)
        for name in ("twins", "operator_calls", "largest_batches", "vocoding")
    }
    | {
        name: getattr(engine, name)
        for name in (
            "overhead",
            "mmi_share",
            "rehearsal",
            "largest_batch",
            "two_processes",
            "planning",
        )
    }
    | {name: getattr(growth, name) for name in ("start_up", "growth", "flat_memory")}
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=("peers", *ENTRIES, *MEASURES), default=("peers", *MEASURES)
    )
    parser.add_argument(
        "--an4", type=Path, default=Path(os.environ.get("HALFSTEP_SHARED", "../shared"), "data/an4")
    )
    parser.add_argument("--peers-python", default=".venv-peers/bin/python")
    parser.add_argument("--batches", type=int, help="in an epoch of a race; by default a few")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names = [n for name in arguments.only for n in (ENTRIES if name == "peers" else [name])]
    if {*ENTRIES, "start_up"} & set(names) and not arguments.an4.is_dir():
        parser.error(f"{arguments.an4} does not exist. Give AN4's folder with --an4.")

    hardware.tune_process()
    pythons = defaultdict(lambda: arguments.peers_python, trainer=sys.executable)
    track, rows = Track(arguments.an4, "cpu", arguments.rounds, pythons), []
    for name in names:
        say(f"Measuring: {name}")
        if entry := ENTRIES.get(name):
            rows += race(replace(entry, batches=arguments.batches or entry.batches), track)[0]
        else:
            needs = {"operator_calls": [arguments.peers_python], "start_up": [arguments.an4]}
            rows += MEASURES[name](*needs.get(name, ()))
    print(", ".join(f"{k} {v}" for k, v in hardware.describe(torch.device("cpu")).items()))
    print(table([("measure", "median (range)"), *rows]))


if __name__ == "__main__":
    main()

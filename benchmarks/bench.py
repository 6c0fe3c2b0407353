"""``make bench``: every CPU benchmark, as one table. Run nothing beside it."""

import argparse
import os
from pathlib import Path

import against_peers
import engine
import torch

from halfstep.runtime import hardware
from halfstep.runtime.console import say, table

ENGINE = ("overhead", "rehearsal", "largest_batch", "two_processes", "planning")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=("peers", *ENGINE), default=("peers", *ENGINE))
    parser.add_argument(
        "--an4", type=Path, default=Path(os.environ.get("HALFSTEP_SHARED", "../shared"), "data/an4")
    )
    parser.add_argument("--peers-python", type=Path, default=Path(".venv-peers/bin/python"))
    parser.add_argument("--batches", type=int, default=2, help="of 32 clips an epoch; AN4 has 29")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if "peers" in arguments.only and not arguments.an4.is_dir():
        parser.error(f"{arguments.an4} does not exist. Give AN4's folder with --an4.")

    hardware.tune_process()
    rows = [("measure", "median (range)")]
    for name in arguments.only:
        say(f"Measuring: {name}")
        if name == "peers":
            where = arguments.an4, arguments.peers_python
            rows += against_peers.run(*where, arguments.batches, arguments.rounds)
        else:
            rows += getattr(engine, name)()
    print(", ".join(f"{k} {v}" for k, v in hardware.describe(torch.device("cpu")).items()))
    print(table(rows))


if __name__ == "__main__":
    main()

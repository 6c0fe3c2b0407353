"""The command that trains a recogniser in several precisions, and compares the results."""

import dataclasses
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional

from halfstep.cli.common import options_of, require
from halfstep.cli.training import Train
from halfstep.engine.options import Options, flag
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say, table


@dataclass(frozen=True, kw_only=True)
class Study(Train):
    """Train a recogniser in each precision with several seeds, and tabulate the results."""

    recipe: Annotated[Positional[str], tyro.conf.arg(metavar="RECIPE")] = field(kw_only=False)
    """conformer, conformer-mmi, wav2vec2 or whisper."""
    out: Path | None = None
    """A folder for the runs and the table. The same command goes on with them."""
    precision: tyro.conf.Suppress[None] = None
    precisions: tuple[Literal["fp32", "tf32", "bf16", "fp16"], ...] = ("fp32", "bf16", "fp16")
    """The others are compared with the first."""
    seeds: int = 3
    """How many runs in each precision."""
    test: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="DATA...")] = ()
    """The data to score on. By default DATA's test split."""
    split: str | None = None
    """The split to score on, such as test-clean."""
    lm: Path | None = None
    """The language model of the search. By default as in evaluate, or a trigram for rescoring."""
    rescore_lm: Path | None = None
    """By default a 4-gram of the training text."""
    json: bool = False
    """Print the results as JSON."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.cli import launch
        from halfstep.data.corpus.layouts.splits import Reader
        from halfstep.recipes import study, using
        from halfstep.recipes.common.searching import Asked
        from halfstep.runtime.system import files

        if self.recipe not in using.RECOGNISERS:
            raise UsageError(f"A study compares WERs, so it takes {', '.join(using.RECOGNISERS)}.")
        require(self.data, "the data to train on: a corpus folder, or a list")
        require(self.precisions, "--precisions at least one")
        if self.out is None or (self.out / "config.json").exists():
            raise UsageError("A study needs a folder of its own for its runs. Give it with --out.")
        if self.seeds < 1:
            raise UsageError(f"--seeds must be 1 or more, not {self.seeds}.")
        if launch.is_launched():
            raise UsageError("A study starts its own processes. Use --devices, not torchrun.")
        for path in (path for path in (self.lm, self.rescore_lm) if path and not path.is_file()):
            raise UsageError(f"The language model {path} does not exist. 'halfstep lm' makes one.")
        asked = Asked(lm=self.lm, rescore_lm=self.rescore_lm)
        if self.recipe == "whisper":
            asked.refuse("is not for whisper. Leave it out.")
        try:
            test = Reader(self.allow_commands).split(
                self.test or self.data,
                self.split or "test",
                or_all=bool(self.test and not self.split),
            )
        except UsageError as error:
            raise UsageError(f"{error} Name the data to score on with --test or --split.") from None

        precisions = list(dict.fromkeys(self.precisions))
        plan = study.Study(self.recipe, options_of(self), precisions, self.seeds, asked)
        for number, run in enumerate(runs := plan.runs(), 1):
            say(f"Run {number} of {len(runs)}: {run.out}")
            with redirect_stdout(sys.stderr):
                train = Train(recipe=self.recipe, devices=self.devices, **vars(run))
                train.run(["train", self.recipe, *_arguments(run)])
        results = plan.results(test)
        files.write_output(self.out / "study.json", files.json_bytes(results))
        files.write_output(self.out / "study.md", f"{_tables(results)}\n".encode())
        print(json.dumps(results) if self.json else _tables(results))


def _arguments(options: Options) -> Iterator[str]:
    """The command line that gives these options, for the processes of several devices."""
    yield from (str(path.absolute()) for path in options.data)
    for option in dataclasses.fields(options):
        if (value := getattr(options, option.name)) != option.default and option.name != "data":
            yield flag(option.name)
            yield from map(
                str, value if isinstance(value, tuple) else [value] * (value is not True)
            )


def _tables(results: Mapping[str, Any]) -> str:
    rows, limit = results["precisions"], results["memory_limit"]
    first, stages = rows[0], list(rows[0]["wer"])
    wers = [["WER, %", *stages]]
    for row in rows:
        cells = (row["wer"][stage] for stage in stages)
        spans = ("{:.2f} ({:.2f} to {:.2f})".format(c["mean"], *c["interval"]) for c in cells)
        wers.append([row["precision"], *spans])
    for row in rows[1:]:
        pairs = ((c["difference"], *c["difference_interval"]) for c in row["wer"].values())
        spans = ("{:+.2f} ({:+.2f} to {:+.2f})".format(*pair) for pair in pairs)
        wers.append([f"{row['precision']} less {first['precision']}", *spans])
    room = f" in {limit / 1e6:,.0f} MB" if limit else ""
    costs = [["", "Audio a second", f"Largest batch{room}", "Steps replayed", "Worst WER"]]
    for row in rows:
        speed = row["audio_seconds_a_second"]
        costs.append(
            [
                row["precision"],
                f"{speed:.4g} s ({speed / first['audio_seconds_a_second']:.2f} times)",
                f"{row['largest_batch_seconds']:,.0f} s",
                f"{row['steps_replayed']:,} of {row['steps']:,}",
                f"{max(max(c['by_seed']) for c in row['wer'].values()):.2f}%",
            ]
        )
    machine = ", ".join(f"{name} {value}" for name, value in results["hardware"].items())
    method = f"Means of {results['seeds']} seed(s), with 95% intervals over seeds and utterances."
    return f"{table(wers)}\n\n{table(costs)}\n\n{results['recipe']}; {machine}. {method}"

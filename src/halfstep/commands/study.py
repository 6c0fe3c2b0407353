"""``halfstep study``."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from halfstep.commands.shared.command import Invocation, JsonFlag, SplitFlag, require
from halfstep.commands.train import Train
from halfstep.engine.options import RunOptions
from halfstep.recipes import registry
from halfstep.recipes.common.options import LanguageModelOptions, SearchOptions
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import flag
from halfstep.runtime.system import files
from halfstep.runtime.system.console import say, table

if TYPE_CHECKING:
    from halfstep.data.corpus.records import Corpus


@dataclass(frozen=True, kw_only=True)
class Study(LanguageModelOptions, JsonFlag, SplitFlag, Train):
    """Train a recogniser in each precision with several seeds, and tabulate the results.

    --out is a folder for the runs and the table, and the same command resumes them. A CTC model is
    also scored with a trigram of the training text, rescored by a 4-gram, unless others are given.
    """

    name = "study"
    run_flags = tuple(name for name in Train.run_flags if name != "precision")

    precisions: tuple[Literal["fp32", "tf32", "bf16", "fp16"], ...] = flag(
        ("fp32", "bf16", "fp16"), help="The others are compared with the first."
    )
    seeds: int = flag(3, help="How many runs in each precision.", at_least=1, at_most=1000)
    test: tuple[Path, ...] = flag(
        (), help="The data to score on. By default DATA's test split.", metavar="DATA..."
    )

    def run(self, invocation: Invocation) -> None:
        """Train every run, score them all, and write and print the results."""
        from halfstep.recipes import study
        from halfstep.recipes.store.config import RunConfig
        from halfstep.runtime import fast_paths

        options = invocation.options_for(self.recipe)
        search = SearchOptions(lm=self.lm, rescore_lm=self.rescore_lm)
        self._refuse_mistakes(options, search)
        test_set = self._test_set(options)

        precisions = list(dict.fromkeys(self.precisions))
        plan = study.Study(self.recipe, options, precisions, self.seeds, search)
        runs = plan.runs()
        given = invocation.given | {"precision", "seed"}
        for number, run in enumerate(runs, 1):
            say(f"Run {number} of {len(runs)}: {run.out}")
            # Absolute, so that no path of the data is taken for a flag.
            data = tuple(path.absolute() for path in run.data)
            arguments = ["train", self.recipe, *flags.to_words(replace(run, data=data), given)]
            # An emulated precision cannot be compiled, and all must have the same batches.
            with redirect_stdout(sys.stderr), fast_paths.none_on_a_cpu():
                self.train(run, arguments, given)

        # Timing builds the model again, so restore the saved options that this command left out.
        first = runs[0]
        assert first.out is not None
        as_trained = RunConfig.read(first.out).resumed_with(first, given)
        plan = replace(plan, options=replace(as_trained, out=options.out))
        results = plan.results(test_set)
        text = _tables(results)
        files.write_output(plan.folder / "study.json", files.json_bytes(results))
        files.write_output(plan.folder / "study.md", f"{text}\n".encode())
        print(json.dumps(results) if self.json else text)

    def _refuse_mistakes(self, options: RunOptions, search: SearchOptions) -> None:
        """Refuse what would otherwise fail only after hours of training."""
        from halfstep.commands.shared import launch
        from halfstep.recipes.capabilities import Recogniser
        from halfstep.recipes.common.ctc import CtcRecogniser

        spec = registry.spec(self.recipe)
        if not spec.offers(Recogniser):
            recognisers = ", ".join(registry.offering(Recogniser))
            raise UsageError(f"A study compares WERs, so it takes a recogniser: {recognisers}.")
        require(options.data, "the data to train on: a corpus folder, or a list")
        require(self.precisions, "at least one precision after --precisions")
        if options.out is None or (options.out / "config.json").exists():
            raise UsageError("A study needs a folder of its own for its runs. Give it with --out.")
        if launch.is_launched():
            raise UsageError("A study starts its own processes. Use --devices, not torchrun.")
        for path in (self.lm, self.rescore_lm):
            if path and not path.is_file():
                raise UsageError(
                    f"The language model {path} does not exist. 'halfstep lm' makes one."
                )
        if search.first_given() and not spec.offers(CtcRecogniser):
            raise UsageError(f"{search.first_given()} is not for {self.recipe}. Leave it out.")

    def _test_set(self, options: RunOptions) -> "Corpus":
        from halfstep.data.corpus.records import say_readings
        from halfstep.recipes.common import corpora

        sources = self.test or options.data
        is_all_test_data = bool(self.test) and not self.split
        try:
            test = corpora.reader(options).split(
                sources, self.split or "test", or_all=is_all_test_data
            )
        except UsageError as error:
            raise UsageError(f"{error} Name the data to score on with --test or --split.") from None
        say_readings(test.readings)
        return test


def _tables(results: Mapping[str, Any]) -> str:
    """Give a study's results as Markdown."""
    precisions = results["precisions"]
    machine = ", ".join(f"{name} {value}" for name, value in results["hardware"].items())
    parts = [
        _wer_table(precisions),
        _cost_table(precisions, results["memory_limit"]),
        f"{results['recipe']}; {machine}. {_method(results['seeds'])}",
    ]
    return "\n\n".join(parts)


def _method(seeds: int) -> str:
    """Say what the figures and their intervals cover."""
    if seeds == 1:
        return (
            "One seed, with 95% intervals over utterances only. Another seed may fall outside "
            "them, so give more --seeds before you trust a difference."
        )
    return f"Means of {seeds} seeds, with 95% intervals over seeds and utterances."


def _wer_table(precisions: Sequence[Mapping[str, Any]]) -> str:
    baseline, *others = precisions
    rows = [["WER, %", *baseline["wer"]]]
    for result in precisions:
        row = [result["precision"]]
        for wer in result["wer"].values():
            low, high = wer["interval"]
            row.append(f"{wer['mean']:.2f} ({low:.2f} to {high:.2f})")
        rows.append(row)
    for result in others:
        row = [f"{result['precision']} minus {baseline['precision']}"]
        for wer in result["wer"].values():
            low, high = wer["difference_interval"]
            row.append(f"{wer['difference']:+.2f} ({low:+.2f} to {high:+.2f})")
        rows.append(row)
    return table(rows)


def _cost_table(precisions: Sequence[Mapping[str, Any]], memory_limit: int | None) -> str:
    within = f" in {memory_limit / 1e6:,.0f} MB" if memory_limit else ""
    baseline_speed = precisions[0]["audio_seconds_a_second"]
    rows = [["", "Audio a second", f"Largest batch{within}", "Steps replayed", "Worst WER"]]
    for result in precisions:
        speed = result["audio_seconds_a_second"]
        worst_wer = max(max(wer["by_seed"]) for wer in result["wer"].values())
        rows.append(
            [
                result["precision"],
                f"{speed:.4g} s ({speed / baseline_speed:.2f} times)",
                f"{result['largest_batch_seconds']:,.0f} s",
                f"{result['steps_replayed']:,} of {result['steps']:,}",
                f"{worst_wer:.2f}%",
            ]
        )
    return table(rows)

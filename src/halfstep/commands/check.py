"""``halfstep check``."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from halfstep.commands.shared.command import Command, Invocation, JsonFlag, require
from halfstep.engine.options import RunOptions
from halfstep.recipes import registry
from halfstep.recipes.common.options import DEFAULT_RECOGNISER
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import flag
from halfstep.runtime.system.console import printable

if TYPE_CHECKING:
    from halfstep.data.corpus.check import Checked
    from halfstep.recipes.common.verification import Verifier

_CORPUS_FLAGS = ("data", "columns", "encoding", "allow_commands", "cache_size")
_MODEL_FLAGS = ("device", "precision")
_TEXT_FLAGS = ("language", "no_normalise")
"""These hold for a recipe and for a model."""


@dataclass(frozen=True, kw_only=True)
class Check(JsonFlag, Command):
    """Say what a corpus holds, and name each file or line that cannot be used."""

    name = "check"
    run_flags = (*_CORPUS_FLAGS, *_MODEL_FLAGS, "start_from")
    builds_recipe = True

    recipe: str | None = flag(
        None,
        help="Apply this recipe's own limits too, such as its longest clip. Its flags then apply.",
        suggestions=tuple(registry.BUILT_IN),
    )
    model: Path | None = flag(
        None,
        help="A recogniser, to name the transcripts that do not match their audio: a run, a model "
        f"folder, or a name on the hub such as {DEFAULT_RECOGNISER}.",
        metavar="MODEL",
    )
    list: bool = flag(False, help="Print a JSON line for each usable utterance.")

    def run(self, invocation: Invocation) -> None:
        """Read every utterance of every split, and print the summary or the listing."""
        from halfstep.data.corpus.check import check
        from halfstep.data.corpus.records import say_problems, say_readings
        from halfstep.recipes.common import corpora

        options = invocation.run_options()
        require(options.data, "the data to check: a corpus folder, or a list")
        self._refuse_idle_flags(invocation)
        # First, so that a wrong name does not wait for all of the audio to be read.
        verifier = _open_verifier(self.model, invocation) if self.model else None
        if self.recipe:
            checked = _check_for_recipe(self.recipe, invocation.options_for(self.recipe))
        else:
            checked = check(options.data, corpora.reader(options))
        if verifier and checked.usable:
            checked = verifier.verify(checked)

        if self.list:
            say_readings(checked.readings)
            say_problems(checked.problems, "Without --list, all are named.")
            if checked.verification:
                checked.verification.say()
            for utterance in checked.listing():
                print(json.dumps(utterance))
        elif self.json:
            print(json.dumps(checked.summary()))
        else:
            print("\n".join(map(printable, checked.lines())))

    def _refuse_idle_flags(self, invocation: Invocation) -> None:
        for name, declaration in self.recipe_flags(None).items():
            if name not in invocation.values or name in _CORPUS_FLAGS:
                continue
            if name in _MODEL_FLAGS:
                if not self.model:
                    raise UsageError(f"{declaration.spelling} needs --model too.")
            elif not self.recipe and not (self.model and name in _TEXT_FLAGS):
                raise UsageError(f"{declaration.spelling} needs --recipe too.")


def _open_verifier(model: Path, invocation: Invocation) -> "Verifier":
    from halfstep.recipes.common.verification import Verifier

    names = (*_CORPUS_FLAGS, *_MODEL_FLAGS, *_TEXT_FLAGS)
    return Verifier.open(model, {k: value for k, value in invocation.values.items() if k in names})


def _check_for_recipe(recipe: str, options: RunOptions) -> "Checked":
    from halfstep.data.corpus import check
    from halfstep.recipes import building
    from halfstep.recipes.common import corpora
    from halfstep.runtime.system import hardware

    spec = registry.spec(recipe)
    if spec.check is None:
        raise UsageError(f"{recipe} has no checks of its own for a corpus. Leave out --recipe.")
    corpus = corpora.reader(options, spec.needs_text).split(options.data, "all", or_all=True)
    options = replace(options, device=str(hardware.pick_device(None)))
    recordings = spec.check(corpus.utterances, building.with_defaults(recipe, options))
    return check.Checked.of(corpus, recordings)

"""``halfstep check``."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from halfstep.commands.shared.command import Command, Invocation, JsonFlag, require
from halfstep.engine.options import RunOptions
from halfstep.recipes import registry
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import flag
from halfstep.runtime.system.console import printable

if TYPE_CHECKING:
    from halfstep.data.corpus.check import Checked

_CORPUS_FLAGS = ("data", "columns", "encoding", "allow_commands", "cache_size")


@dataclass(frozen=True, kw_only=True)
class Check(JsonFlag, Command):
    """Say what a corpus holds, and name each file or line that cannot be used."""

    name = "check"
    run_flags = (*_CORPUS_FLAGS, "start_from")
    builds_recipe = True

    recipe: str | None = flag(
        None,
        help="Apply this recipe's own limits too, such as its longest clip. Its flags then apply.",
        suggestions=tuple(registry.BUILT_IN),
    )
    list: bool = flag(False, help="Print a JSON line for each usable utterance.")

    def run(self, invocation: Invocation) -> None:
        """Read every utterance of every split, and print the summary or the listing."""
        from halfstep.data.corpus.check import check
        from halfstep.data.corpus.records import say_problems, say_readings
        from halfstep.recipes.common import corpora

        options = invocation.run_options()
        require(options.data, "the data to check: a corpus folder, or a list")
        if self.recipe:
            checked = _check_for_recipe(self.recipe, invocation.options_for(self.recipe))
        else:
            self._refuse_recipe_flags(invocation)
            checked = check(options.data, corpora.reader(options))

        if self.list:
            say_readings(checked.readings)
            say_problems(checked.problems, "Without --list, all are named.")
            for utterance in checked.listing():
                print(json.dumps(utterance))
        elif self.json:
            print(json.dumps(checked.summary()))
        else:
            print("\n".join(map(printable, checked.lines())))

    def _refuse_recipe_flags(self, invocation: Invocation) -> None:
        for name, declaration in self.recipe_flags(None).items():
            if name in invocation.values and name not in _CORPUS_FLAGS:
                raise UsageError(f"{declaration.spelling} needs --recipe too.")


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

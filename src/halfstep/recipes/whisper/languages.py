"""Choosing the language and the task of each utterance: by a flag, its list, or the model."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from halfstep.recipes.whisper.prompt import TASKS, Prompt
from halfstep.runtime.errors import UsageError, unknown_name_error
from halfstep.runtime.system.console import say, warn


class ListedLanguages(NamedTuple):
    """The languages that a corpus gives for its utterances."""

    known: Counter[str]
    """The number of utterances, by Whisper's code."""
    unknown: Counter[str]
    """The same for those that the model has no token for, as the corpus spells them."""
    unlabelled: int

    @classmethod
    def of(cls, languages: Sequence[str | None], prompt: Prompt) -> "ListedLanguages":
        """Count the utterances' languages, in whatever way they are spelled."""
        known: Counter[str] = Counter()
        unknown: Counter[str] = Counter()
        for name, count in Counter(filter(None, languages)).items():
            code = prompt.code_of(name)
            if code:
                known[code] += count
            else:
                unknown[name] += count
        return cls(known, unknown, len(languages) - known.total() - unknown.total())

    def warn_if_overridden(self, language: str, by: str) -> None:
        """Warn if utterances that are listed in another language all get this one."""
        others = Counter({code: count for code, count in self.known.items() if code != language})
        if others:
            warn(f"The data has {_listed(others)}, but {by} gives every utterance '{language}'.")

    def warn_of_the_rest(self, fate: str) -> None:
        """Warn of the utterances whose list gives no language that the model has."""
        if self.unknown:
            warn(f"This Whisper has no token for the language of {_listed(self.unknown)}: {fate}.")
        if self.known and self.unlabelled:
            warn(f"The data gives no language for {self.unlabelled:,} utterance(s): {fate}.")

    def say_used(self) -> None:
        """Say that each utterance gets its own language."""
        say(f"The languages are the data's: {_listed(self.known)}. --language overrides them.")


def listed_tasks(tasks: Sequence[str | None], prompt: Prompt) -> dict[str | None, str]:
    """Give Whisper's name for each task that a corpus spells. One that it lacks is refused."""
    names: dict[str | None, str] = {}
    for spelled in sorted(set(filter(None, tasks))):
        name = spelled.strip("<|> ").lower()
        if name not in TASKS:
            raise unknown_name_error("task of Whisper's named", spelled, TASKS)
        if name == "translate" and not prompt.language_tokens:
            raise UsageError(
                "The data has rows to translate, and this Whisper only transcribes English. Take "
                "one without '.en'."
            )
        names[spelled] = name
    return names


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} utterance(s) in '{name}'" for name, count in counts.most_common())

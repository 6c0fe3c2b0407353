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


class ListedTasks(NamedTuple):
    """The tasks that a corpus gives, if any. A row without one is then to be transcribed."""

    names: dict[str | None, str]
    """Whisper's name for each task, by the corpus's spelling."""
    counts: Counter[str]
    """The number of utterances, by that name."""

    @classmethod
    def of(cls, tasks: Sequence[str | None], prompt: Prompt) -> "ListedTasks":
        """Count the utterances' tasks. One that the model lacks is refused."""
        listed = cls({}, Counter())
        for spelled, count in Counter(tasks if any(tasks) else ()).items():
            name = (spelled or "transcribe").strip("<|> ").lower()
            if name not in TASKS:
                raise unknown_name_error("task of Whisper's named", name, TASKS)
            if name == "translate" and not prompt.task_tokens:
                raise UsageError(
                    "The data has rows to translate, and this Whisper only transcribes English. "
                    "Take one without '.en'."
                )
            listed.names[spelled] = name
            listed.counts[name] += count
        return listed

    def warn_if_overridden(self, task: str) -> None:
        """Warn if utterances that are listed with another task all get this one."""
        others = self.counts.total() - self.counts[task]
        if others:
            warn(f"{others:,} utterance(s) are listed with another task, but --task is {task}.")

    def say_used(self) -> None:
        """Say that each utterance gets its own task."""
        counts = ", ".join(f"{count:,} to {task}" for task, count in self.counts.most_common())
        say(f"The tasks are the data's: {counts}. --task overrides them.")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} utterance(s) in '{name}'" for name, count in counts.most_common())

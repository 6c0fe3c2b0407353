"""Choosing the language and the task of each utterance: by a flag, its list, or the model."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from halfstep.recipes.common.tasks import task_name
from halfstep.recipes.whisper.clips import Clips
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
            name = task_name(spelled or "transcribe")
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


def choose_languages(
    prompt: Prompt,
    train: Clips,
    valid: Clips,
    *,
    is_resumed: bool,
    earlier: Sequence[str],
    detect: Callable[[], str],
) -> list[str]:
    """Set a run's one language, or else give each training clip its own.

    Args:
        prompt: The model's.
        train: The run's training clips.
        valid: Its validation clips, which get their list's languages.
        is_resumed: Whether the run has begun, and so keeps its language.
        earlier: The languages that the model has been trained on, if they were several.
        detect: Detects the language of the training clips.

    Returns:
        The run's languages if they are several, the commonest first.
    """
    listed = ListedLanguages.of(train.languages, prompt)
    codes = [code for code, _ in listed.known.most_common()]
    if prompt.is_language_given:
        listed.warn_if_overridden(str(prompt.language), by="--language")
        return []
    if len(codes) > 1:
        listed.say_used()
        prompt.use(None)
        for language in set(train.languages):
            code = prompt.code_of(language) or codes[0]
            train.language_tokens[language] = prompt.language_tokens[code]
    elif is_resumed and prompt.language:
        listed.warn_if_overridden(prompt.language, by="this run, as it began,")
        if codes and codes != [prompt.language]:
            return []
    elif codes:
        listed.say_used()
        prompt.use(codes[0])
    elif is_resumed:  # on other data than its several languages, with no weights yet to detect by
        prompt.use(earlier[0])
    elif prompt.lacks_language:
        prompt.use(detect())
        say(f"The language sounds like '{prompt.language}'. If not, give --language.")
    elif prompt.language_tokens:
        say(f"The language is the model's own, '{prompt.language}'. If not, give --language.")
    listed.warn_of_the_rest(f"they are trained as '{prompt.language or codes[0]}'")
    _use_listed_languages(prompt, valid)
    return codes if len(codes) > 1 else []


def choose_tasks(prompt: Prompt, train: Clips, valid: Clips, *, is_resumed: bool) -> None:
    """Give a run's clips their list's tasks. The model is saved with the commonest."""
    counts = ListedTasks.of(train.tasks, prompt).counts
    if not is_resumed and not prompt.is_task_given:
        if counts:
            prompt.use_task(max(counts, key=counts.__getitem__))
        elif prompt.task == "translate":
            say("The model translates, so the texts are taken for English. If not, give --task.")
    _use_listed_tasks(prompt, train)
    _use_listed_tasks(prompt, valid)


def choose_for_scoring(prompt: Prompt, clips: Clips) -> None:
    """Give clips their list's languages and tasks, unless flags override those, and say so."""
    _use_listed_tasks(prompt, clips)
    listed = ListedLanguages.of(clips.languages, prompt)
    language = prompt.language
    if prompt.is_language_given:
        listed.warn_if_overridden(str(language), by="--language")
        return
    if listed.known:
        listed.say_used()
        if language and set(listed.known) != {language}:
            warn(f"The model is set to '{language}'. To score it so, give --language {language}.")
    elif language is None:
        say("The language is detected in each utterance. If it is known, give --language.")
    listed.warn_of_the_rest(f"they are taken for '{language}'" if language else "it is detected")
    _use_listed_languages(prompt, clips)


def _use_listed_languages(prompt: Prompt, clips: Clips) -> None:
    """Give each clip the token of the language that its corpus names, if the model has one."""
    tokens = prompt.language_tokens
    for language in set(clips.languages):
        code = prompt.code_of(language)
        if code in tokens:
            clips.language_tokens[language] = tokens[code]


def _use_listed_tasks(prompt: Prompt, clips: Clips) -> None:
    """Give each clip the task that its corpus names, unless ``--task`` is given."""
    listed = ListedTasks.of(clips.tasks, prompt)
    if prompt.is_task_given:
        listed.warn_if_overridden(prompt.task)
    elif set(listed.counts) - {prompt.task}:
        listed.say_used()
        tokens = prompt.task_tokens
        clips.task_tokens = {spelled: tokens[task] for spelled, task in listed.names.items()}


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} utterance(s) in '{name}'" for name, count in counts.most_common())

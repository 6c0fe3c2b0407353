"""The tokens that Whisper's decoder starts from, which tell it the language and the task."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from halfstep.data.text import languages
from halfstep.recipes.common.hugging_face import HfModel, HfTokenizer
from halfstep.runtime.errors import UsageError, unknown_name_error

MAX_PROMPT_TOKENS = 4
"""Start, language, task and no-timestamps."""

LANGUAGE_POSITION = 1
TASK_POSITION = 2

_MULTILINGUAL_VOCABULARY_SIZE = 51865
_NO_TIMESTAMPS = "<|notimestamps|>"
TASKS = ("transcribe", "translate")
_WHISPERS_CODES = {"nb": "no", "fil": "tl", "jv": "jw"}


class Prompt:
    """A model's language and task.

    They are kept in its generation config, which ``generate`` reads and which is saved with it.
    """

    def __init__(self, hf_model: HfModel, tokenizer: HfTokenizer) -> None:
        self.is_language_given = False
        """Whether ``--language`` has chosen it, so that it holds for every utterance."""
        self.is_task_given = False
        """Likewise for ``--task``."""
        self._tokenizer = tokenizer
        tokenizer_module = importlib.import_module(type(tokenizer).__module__)
        self._codes_by_name: dict[str, str] = dict(tokenizer_module.TO_LANGUAGE_CODE)

        self._config = hf_model.generation_config
        self._config.update(forced_decoder_ids=None, num_beams=1, return_timestamps=False)
        vars(hf_model.config).pop("forced_decoder_ids", None)
        self._complete_config(hf_model.config.vocab_size)

    @property
    def language_tokens(self) -> dict[str, int]:
        """The token of each language, by its code. A model for English alone has none."""
        if not getattr(self._config, "is_multilingual", False):
            return {}
        tokens = getattr(self._config, "lang_to_id", {})
        return {name.strip("<|>"): token for name, token in tokens.items()}

    @property
    def task_tokens(self) -> dict[str, int]:
        """The token of each task. A model for English alone has none."""
        return dict(self._config.task_to_id) if self.language_tokens else {}

    @property
    def lacks_language(self) -> bool:
        """Whether the model takes a language and none is chosen, so that it must be detected."""
        return bool(self.language_tokens) and not self._config.language

    @property
    def language(self) -> str | None:
        """The code of the language that is chosen, if one is."""
        return self._config.language if self.language_tokens else "en"

    @property
    def task(self) -> str:
        """The task that is chosen."""
        return str(self._config.task) if self.language_tokens else "transcribe"

    def choose(self, language: str | None, task: str | None) -> None:
        """Set the language, by code or name, and the task. ``None`` keeps the model's own."""
        self.is_language_given = bool(language)
        self.is_task_given = bool(task)
        code = self._language_code(language or getattr(self._config, "language", None) or "")
        if not self.language_tokens:
            if code not in ("", "en") or task == "translate":
                raise UsageError("This Whisper only transcribes English. Take one without '.en'.")
            return
        if code and code not in self.language_tokens:
            known = [*self.language_tokens, *self._codes_by_name]
            raise unknown_name_error("language of Whisper's named", code, known)
        self._config.language = code or None
        self._config.task = task or getattr(self._config, "task", None) or "transcribe"

    def use(self, code: str | None) -> None:
        """Set the language to a key of ``language_tokens``, or leave it to be detected."""
        if self.language_tokens:
            self._config.language = code

    def use_task(self, task: str) -> None:
        """Set the task, to one that the model has."""
        if self.language_tokens:
            self._config.task = task

    @contextmanager
    def doing(self, task: str) -> Iterator[None]:
        """Decode with this task within the block."""
        chosen = self.task
        self.use_task(task)
        try:
            yield
        finally:
            self.use_task(chosen)

    def code_of(self, language: str | None) -> str | None:
        """Give Whisper's code for a language as a corpus spells it, if the model has one."""
        code = self._language_code(language or "")
        return code if code in (self.language_tokens or ["en"]) else None

    def tokens(self, language: str | None = None, task: str | None = None) -> list[int]:
        """Give the prompt's tokens, for a language's code and a task, or else the chosen ones."""
        tokens = [self._config.decoder_start_token_id]
        if self.language_tokens:
            tokens.append(self.language_tokens[language or self._config.language])
            tokens.append(self._config.task_to_id[task or self._config.task])
        tokens.append(self._tokenizer.convert_tokens_to_ids(_NO_TIMESTAMPS))
        return tokens

    def _language_code(self, language: str) -> str:
        """Turn ``German``, ``de_AT``, ``deu`` or ``<|de|>`` into ``de``."""
        language = language.strip("<|> ").lower()
        if language in self._codes_by_name:
            return self._codes_by_name[language]
        code = languages.code(language) or ""
        return _WHISPERS_CODES.get(code, self._codes_by_name.get(code, code))

    def _complete_config(self, vocabulary_size: int) -> None:
        """Fill in the prompt's tokens, which older checkpoints list only in their tokenizers."""
        added_tokens = self._tokenizer.get_added_vocab()
        has_multilingual_size = vocabulary_size >= _MULTILINGUAL_VOCABULARY_SIZE
        fallbacks = {
            "is_multilingual": has_multilingual_size,
            "no_timestamps_token_id": added_tokens.get(_NO_TIMESTAMPS),
        }
        if getattr(self._config, "is_multilingual", has_multilingual_size):
            names = [f"<|{code}|>" for code in self._codes_by_name.values()]
            fallbacks["lang_to_id"] = {
                name: added_tokens[name] for name in names if name in added_tokens
            }
            fallbacks["task_to_id"] = {task: added_tokens.get(f"<|{task}|>") for task in TASKS}
        for name, value in fallbacks.items():
            if getattr(self._config, name, None) is None:
                vars(self._config)[name] = value
        self._config._from_model_config = False  # or saving and loading would drop all that

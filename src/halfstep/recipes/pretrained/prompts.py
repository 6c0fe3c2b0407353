"""What a decoder is told before it writes: above all the language, in its model's own way."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.text import languages
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.console import say, warn


class Request(NamedTuple):
    """A call of a processor that turns one clip into the arguments of ``generate``."""

    method: str
    arguments: Mapping[str, Any]

    def of(self, processor: Any, samples: Floats) -> dict[str, Any]:
        """Make the call."""
        return dict(getattr(processor, self.method)(samples, **self.arguments))

    def of_silence(self, processor: Any) -> dict[str, Any]:
        """Make the call for a second of silence."""
        return self.of(processor, np.zeros(processor.feature_extractor.sampling_rate, np.float32))


class Prompts:
    """The prompt of a model that takes no language. Subclasses have one for each language."""

    takes_language = False
    default: str | None = None
    """The code that is used if the language is unknown, or one that the model lacks."""

    def __init__(self) -> None:
        self._tokens: dict[str | None, tuple[int, ...] | ValueError] = {}
        self._announced: set[str | None] = set()
        self.is_quiet = False
        """Whether all has been said, as in a resumed run."""

    def make(self, code: str | None) -> list[int]:
        """Give the tokens for a language's code, or raise ``ValueError`` if the model lacks it."""
        return []

    def request(self, language: str | None) -> Request | None:
        """Give the call that makes the prompt, if a pipeline alone would leave it out."""
        return None

    def settings(self, language: str | None) -> dict[str, Any]:
        """Give the arguments from which ``generate`` makes the prompt, if it does."""
        return {}

    def code(self, language: str | None) -> str | None:
        """Give the code of the prompt that a language gets, however that is spelled."""
        code = languages.code(language)
        if code is None or isinstance(self._made(code), ValueError):
            return self.default
        return code

    def tokens(self, language: str | None) -> tuple[int, ...]:
        """Give a language's tokens."""
        made = self._made(self.code(language))
        if isinstance(made, ValueError):
            raise UsageError(f"The model's processor makes no prompt: {first_line(made)}.")
        return made

    def require(self, language: str | None) -> None:
        """Refuse a ``--language`` that the model lacks."""
        made = self._made(languages.code(language)) if language else None
        if isinstance(made, ValueError):
            raise UsageError(
                f"The model has no prompt for --language {language} ({first_line(made)}). To "
                "teach it a new language, give the nearest one that it has."
            )

    def announce(self, language: str | None) -> None:
        """Say once which prompt a language gets, if that is not its own."""
        if self.is_quiet or not self.takes_language or language in self._announced:
            return
        self._announced.add(language)
        used = f"the prompt is for {languages.describe(self.default)}" if self.default else None
        if language is None and used:
            say(f"No language is given, so {used}. --language chooses another.")
        elif language and self.code(language) != languages.code(language):
            warn(
                f"The model has no prompt for {languages.describe(language)}, so "
                f"{used or 'it is told no language'}. --language chooses another."
            )

    def _made(self, code: str | None) -> tuple[int, ...] | ValueError:
        if code not in self._tokens:
            try:
                self._tokens[code] = tuple(self.make(code))
            except ValueError as error:
                self._tokens[code] = error
        return self._tokens[code]


class ProcessorPrompts(Prompts):
    """The prompts that Canary's and Cohere's processors make, to transcribe with punctuation."""

    takes_language = True
    default = "en"

    def __init__(self, processor: Any, model_type: str) -> None:
        super().__init__()
        self._processor = processor
        self._argument = "source_language" if model_type == "canary" else "language"

    @staticmethod
    def are_made_by(processor: Any) -> bool:
        """Tell whether a processor makes prompts."""
        methods = ("apply_transcription_request", "get_decoder_prompt_ids")
        return any(hasattr(processor, method) for method in methods)

    def make(self, code: str | None) -> list[int]:
        """Ask the processor."""
        inputs = self._request_for(code).of_silence(self._processor)
        tokens: list[int] = inputs["decoder_input_ids"][0].tolist()
        if code != self.default and len(tokens) != len(self.tokens(None)):
            raise ValueError("its tokenizer has no token for that")
        return tokens

    def request(self, language: str | None) -> Request:
        """Give the processor's call."""
        return self._request_for(self.code(language))

    def _request_for(self, code: str | None) -> Request:
        if hasattr(self._processor, "apply_transcription_request"):
            return Request("apply_transcription_request", {self._argument: code})
        rate = self._processor.feature_extractor.sampling_rate
        return Request("__call__", {self._argument: code, "sampling_rate": rate})


class TokenPrompts(Prompts):
    """SeamlessM4T's prompts: one token for each language, under a name such as ``deu``."""

    takes_language = True
    default = "en"

    def __init__(self, tokens: Mapping[str, int]) -> None:
        super().__init__()
        self._by_name = dict(tokens)

    def make(self, code: str | None) -> list[int]:
        """Give the language's token."""
        return [self._by_name[self._name_of(code)]]

    def settings(self, language: str | None) -> dict[str, Any]:
        """Name the language as ``generate`` does."""
        return {"tgt_lang": self._name_of(self.code(language))}

    def _name_of(self, code: str | None) -> str:
        for name in self._by_name:
            if languages.code(name) == code:
                return name
        raise ValueError(f"it has {', '.join(self._by_name)}")

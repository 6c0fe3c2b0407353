"""MMS, which has one set of small adapter layers and one CTC head for each of its languages."""

import difflib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from halfstep.data.text import languages
from halfstep.recipes.common import hf_checkpoints, hugging_face
from halfstep.recipes.common.hugging_face import HfConfig, HfModel
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_VOCABULARIES = "vocab.json"


def has_adapters(config: HfConfig) -> bool:
    """Tell whether a model's layers have MMS's adapters."""
    return bool(getattr(config, "adapter_attn_dim", None))


@dataclass(frozen=True)
class Languages:
    """The languages of a checkpoint, by its own names for them, such as ``tur``."""

    checkpoint: str
    classes: dict[str, int]
    """The size of each one's vocabulary."""
    default: str | None
    """The one whose adapters and head are among the checkpoint's main weights."""

    @classmethod
    def of(cls, checkpoint: str, config: HfConfig) -> Self | None:
        """Read them, if the checkpoint has a choice of languages."""
        if not has_adapters(config) or not hf_checkpoints.has_file(checkpoint, _VOCABULARIES):
            return None
        with hugging_face.loading(checkpoint) as transformers:
            path = transformers.utils.cached_file(checkpoint, _VOCABULARIES)
            entries = json.loads(Path(path).read_bytes())
            settings = transformers.models.auto.tokenization_auto.get_tokenizer_config(checkpoint)
        classes = {name: len(entry) for name, entry in entries.items() if isinstance(entry, dict)}
        return cls(checkpoint, classes, settings.get("target_lang")) if len(classes) > 1 else None

    def matching(self, language: str) -> list[str]:
        """Give the names that a language may mean, such as those of its scripts."""
        if language in self.classes:
            return [language]
        return [name for name in self.classes if languages.code(name) == languages.code(language)]

    def find(self, language: str) -> str | None:
        """Give the name of a language such as ``tr`` or ``Turkish``. Refuse one with several."""
        names = self.matching(language)
        if len(names) > 1:
            raise UsageError(
                f"{self.checkpoint} has several adapters for '{language}'. Give --language one of "
                f"these: {', '.join(names)}."
            )
        return names[0] if names else None

    def lack_of(self, language: str) -> str:
        """Say in a sentence that a language is not among them."""
        near = difflib.get_close_matches(language.lower(), self.classes)
        hint = f" (the nearest names are {', '.join(near)})" if near else ""
        return f"{self.checkpoint} has no adapter for '{language}'{hint}."

    def load(self, model: HfModel, name: str) -> None:
        """Put a language's adapters and head into the model."""
        if name != self.default:
            files = (f"adapter.{name}.safetensors", f"adapter.{name}.bin")
            if not hf_checkpoints.has_file(self.checkpoint, *files):
                raise UsageError(f"{self.checkpoint} lacks {files[0]}. Put that file there too.")
            with hugging_face.loading(self.checkpoint):
                model.load_adapter(name)  # which reads a .bin with weights_only
        say(f"Using the adapter and the head of '{name}', one of {len(self.classes):,} languages.")

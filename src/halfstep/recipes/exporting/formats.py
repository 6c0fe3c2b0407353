"""The export formats, and which of them a recipe's models have.

A new format is a subclass of ``Format``, a line here, and a choice of ``--format``.
"""

from pathlib import Path

from halfstep.recipes import registry
from halfstep.recipes.capabilities import Exporter
from halfstep.recipes.common.synthesis import MelSynthesizer
from halfstep.recipes.exporting.ctranslate2_format import CTranslate2Format
from halfstep.recipes.exporting.format import Format
from halfstep.recipes.exporting.ggml_format import GgmlFormat
from halfstep.recipes.exporting.onnx.format import OnnxFormat
from halfstep.recipes.exporting.onnx.transducer import OnnxTransducerFormat
from halfstep.recipes.exporting.piper_format import PiperFormat
from halfstep.recipes.exporting.transformers_format import TransformersFormat
from halfstep.recipes.store import saved
from halfstep.runtime.errors import UsageError

DEFAULT = "transformers"

FORMATS: dict[str, list[type[Format]]] = {
    "transformers": [TransformersFormat],
    "ctranslate2": [CTranslate2Format],
    "ggml": [GgmlFormat],
    "onnx": [OnnxTransducerFormat, OnnxFormat],
    "piper": [PiperFormat],
}
"""The classes that write each format. A model gets the first that takes it."""


def class_for(name: str, recipe: str) -> type[Format] | None:
    """Give the class that writes a recipe's models in a format, if one does."""
    spec = registry.spec(recipe)
    return next((each for each in FORMATS[name] if spec.offers(each.capability)), None)


def names_for(recipe: str) -> list[str]:
    """Give the formats that take a recipe's models."""
    return [name for name in FORMATS if class_for(name, recipe)]


def unsuitable_error(model: Path, recipe: str, asked: str) -> UsageError:
    """Make the error for a model that cannot be exported as ``asked``. It says how it can be."""
    spec = registry.spec(recipe)
    names = names_for(recipe)
    if names:
        remedy = f"Give --format {' or '.join(names)}."
    elif spec.offers(Exporter):
        remedy = "Without that, it is written as its recipe says."
    elif spec.offers(MelSynthesizer):
        remedy = "With --mels-of DATA, its mels are written for a vocoder."
    else:
        remedy = f"No format takes it, but any PyTorch program reads its {saved.WEIGHTS}."
    return UsageError(f"{model} is a model of {recipe}, which is not exported {asked}. {remedy}")

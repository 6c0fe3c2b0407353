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
from halfstep.recipes.pretrained.recogniser import AnyRecogniser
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


def classes_for(model: Path, recipe: str) -> dict[str, type[Format]]:
    """Give the formats that take a model, each with the class that writes it."""
    loaded = registry.spec(recipe).loaded
    if loaded is AnyRecogniser:  # of which only CTC models have an ONNX graph
        loaded = AnyRecogniser.class_for(model)
    classes: dict[str, type[Format]] = {}
    for name, candidates in FORMATS.items():
        for candidate in candidates:
            if loaded and issubclass(loaded, candidate.capability):
                classes.setdefault(name, candidate)
    return classes


def unsuitable_error(model: Path, recipe: str, asked: str) -> UsageError:
    """Make the error for a model that cannot be exported as ``asked``. It says how it can be."""
    spec = registry.spec(recipe)
    names = classes_for(model, recipe)
    if names:
        remedy = f"Give --format {' or '.join(names)}."
    elif spec.offers(Exporter):
        remedy = "Without that, it is written as its recipe says."
    elif spec.offers(MelSynthesizer):
        remedy = "With --mels-of DATA, its mels are written for a vocoder."
    else:
        remedy = f"No format takes it, but any PyTorch program reads its {saved.WEIGHTS}."
    return UsageError(f"{model} is a model of {recipe}, which is not exported {asked}. {remedy}")

"""The kinds of model that the recipe takes."""

from halfstep.recipes.common.hugging_face import HfConfig
from halfstep.recipes.pretrained.ctc import CtcKind
from halfstep.recipes.pretrained.kind import Kind
from halfstep.recipes.pretrained.seq2seq import Seq2SeqKind
from halfstep.recipes.pretrained.speech_lm import SpeechLmKind
from halfstep.recipes.pretrained.transducer import TransducerKind

KINDS: tuple[type[Kind], ...] = (CtcKind, TransducerKind, Seq2SeqKind, SpeechLmKind)


def kind_of(config: HfConfig) -> type[Kind] | None:
    """Give the first kind that accepts a transformers model."""
    return next((kind for kind in KINDS if kind.accepts(config)), None)

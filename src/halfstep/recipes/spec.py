"""``RecipeSpec``: all that halfstep knows of a recipe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from halfstep.engine.loss import LossFunction
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.engine.step.micro_batches import SplitRule
from halfstep.recipes.capabilities import LoadedModel, Recogniser

if TYPE_CHECKING:  # it imports the audio libraries, which a user's recipe does not need
    from halfstep.data.corpus.recordings import Recordings
    from halfstep.data.corpus.records import Utterance

OptionsT = TypeVar("OptionsT", bound=RunOptions)


class ReplayParts(NamedTuple):
    """What it takes to run a saved bad batch again. The batch's folder has the weights."""

    model: nn.Module
    loss: LossFunction | Mapping[str, LossFunction]
    split: SplitRule = "rows"


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What ``halfstep evaluate`` was asked for, beside the data in the options."""

    split: str | None = None
    recogniser: Recogniser | None = None
    """For a synthesizer: transcribes its speech, to give a WER."""
    trials: Path | None = None
    """For a speaker encoder: the list of verification trials."""


@dataclass(frozen=True, kw_only=True)
class GpuDefaults:
    """How a recipe's defaults change on GPUs. Without a field, that default does not."""

    base_from_hours: float | None = None
    """The least audio that the ``base`` preset is the default for."""
    busy_seconds: float | None = None
    """The audio in a step that keeps one fast GPU busy."""
    least_updates: int = 1
    """The batch size does not grow so far that a run of the default length has fewer."""


@dataclass(frozen=True, kw_only=True)
class RecipeSpec(Generic[OptionsT]):
    """Describes a recipe: its flags, how to train it, and what its trained model can do.

    Name one on the command line as ``my_file.py:SPEC``. The three attributes below are public. The
    others serve the built-in recipes, which read corpora and pretrained models through halfstep.

    Attributes:
        options: ``RunOptions``, or a subclass that declares the recipe's own flags.
        build: Makes the model, optimizer, loss and data of a run from its options.
        loaded: The class of a trained model in use. Its bases, such as ``Recogniser`` and
            ``Embedder``, decide which commands take the model. Without one, ``evaluate`` and
            ``transcribe`` call ``build`` again, and use the functions of its ``Recipe``.
    """

    options: type[OptionsT]
    build: Callable[[OptionsT], Recipe]
    loaded: type[LoadedModel] | None = None

    defaults: Callable[[OptionsT], OptionsT] = lambda options: options
    """Fills in the defaults that a run must store, so that a later release resumes the same run."""
    on_gpus: GpuDefaults = field(default_factory=GpuDefaults)
    stores_lr: bool = False
    """Whether the optimizer's learning rate is the value of ``--lr``, and is stored as such."""
    has_dropout: bool = True
    """Whether ``--dropout`` has a layer to set. If not, it is refused before the corpus is read."""
    handles_start_from: bool = False
    """Whether ``build`` deals with ``--from`` itself, as ``saved.starting_point`` helps it to.

    If not, halfstep takes that model's ``"fixed"`` flags, and loads its weights into the built one.
    """
    accepts_pretrained: Callable[[Any], bool] = lambda config: False
    """Whether a transformers model with this configuration is one of this recipe's."""
    finish: Callable[[OptionsT], None] | None = None
    """Runs on the first process when a run has ended."""

    check: "Callable[[Sequence[Utterance], OptionsT], Recordings] | None" = None
    """For ``halfstep check --recipe``: gives what the recipe could train on, and what not."""
    needs_text: bool = True
    """Whether an utterance without a transcript is unusable."""
    evaluate: Callable[[Any, OptionsT, Evaluation], dict[str, float]] | None = None
    """Scores a loaded model on ``options.data``. A recogniser needs none: it gets a WER."""
    for_replay: Callable[[Path, torch.device], ReplayParts] | None = None
    """Makes a run's model and loss from its folder. Without it, ``replay`` needs the corpus."""

    def offers(self, capability: type[LoadedModel]) -> bool:
        """Tell whether the recipe's models have a capability, without loading one."""
        return self.loaded is not None and issubclass(self.loaded, capability)

"""The base class of the modules that take the place of a transformers module."""

from typing import Any

from torch import nn

from halfstep.ops.dropout import Dropout


class Replacement(nn.Module):
    """A module with its own ``forward``, and the children and parameters of a transformers one.

    It shares them under their own names, so the state dicts are the same. Dropout layers become
    those of ``ops``.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        for name, child in original.named_children():
            self.add_module(name, Dropout(child.p) if isinstance(child, nn.Dropout) else child)
        for name, parameter in original.named_parameters(recurse=False):
            self.register_parameter(name, parameter)

    def __getattr__(self, name: str) -> Any:  # for the type checker, which cannot know the names
        return super().__getattr__(name)

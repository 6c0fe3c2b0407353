"""The settings of ``torch.compile`` that it takes no argument for."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from halfstep.runtime.torch_compat.lookup import find


def compiling_up_to(versions: int) -> AbstractContextManager[Any]:
    """Let one function be compiled in so many versions inside the block, and not just in eight."""
    patch = find("torch._dynamo:config.patch")
    if patch is None:
        return nullcontext()
    limits: AbstractContextManager[Any] = patch(
        cache_size_limit=versions, accumulated_cache_size_limit=versions
    )
    return limits

"""Undoing what a forward pass does to a model's buffers."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class BufferSnapshot:
    """Covers buffers that are changed in place and those that are assigned anew."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._slots = [(m, dict(m._buffers), dict(vars(m))) for m in modules if m._buffers]
        self._originals = self.current()
        self._copies = [buffer.detach().clone() for buffer in self._originals]

    def current(self) -> list[Tensor]:
        live = (buffer for module, _, _ in self._slots for buffer in module._buffers.values())
        return [b for b in live if b is not None and not nn.parameter.is_lazy(b)]

    @torch.no_grad()
    def restore(self) -> None:
        for module, buffers, attributes in self._slots:
            if any(module._buffers.get(name) is not buffer for name, buffer in buffers.items()):
                module._buffers.update(buffers)
                # A cache that was rebuilt keeps its length, or the like, in a plain attribute.
                vars(module).update({k: v for k, v in attributes.items() if k != "forward"})
        for original, copy in zip(self._originals, self._copies, strict=True):
            if original.shape == copy.shape and 0 not in original.stride():
                original.copy_(copy)
            else:  # resized, or an expanded view that cannot be written to
                original.data = copy.clone()

    @torch.no_grad()
    def spoiled(self) -> Tensor | None:
        """How many more buffers are not finite now than before: a mask may hold -inf on purpose."""

        def count(buffers: list[Tensor]) -> Tensor | None:
            floats = [b for b in buffers if b.is_floating_point() and b.numel()]
            if not floats:
                return None
            norms = [norm.to(floats[0].device) for norm in torch._foreach_norm(floats)]
            return (~torch.stack(norms).isfinite()).sum()

        now, before = count(self.current()), count(self._copies)
        return now if now is None or before is None else now - before

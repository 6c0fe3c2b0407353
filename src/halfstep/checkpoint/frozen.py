"""A frozen base, as under LoRA, is written once to a run's folder ``frozen``.

Checkpoints and saved bad batches then leave out each tensor that is still the same there, and
``bundle.read`` puts it back. "The same" is decided by a hash at each save, so a frozen weight that
does change, like a teacher's moving average, is saved as any other.
"""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from halfstep.checkpoint import bundle
from halfstep.checkpoint.bundle import FROZEN, Bundle
from halfstep.checkpoint.weights import state_tensors
from halfstep.runtime import trees
from halfstep.runtime.row_shards import is_sharded

_MIN_BYTES = 1 << 20


def base_names(model: nn.Module) -> list[str]:
    """Name the frozen parameters, if they are in half precision or are most of a large model."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    ready = {name: p for name, p in parameters.items() if not nn.parameter.is_lazy(p)}
    frozen = {name: p for name, p in ready.items() if not p.requires_grad}
    frozen_bytes = sum(p.nbytes for p in frozen.values())
    is_most = 2 * frozen_bytes > sum(p.nbytes for p in ready.values())
    is_half = any(p.dtype in trees.HALF_TYPES for p in frozen.values())
    return list(frozen) if is_half or (is_most and frozen_bytes >= _MIN_BYTES) else []


def leave_out_base(run_dir: Path, content: Bundle, names: Collection[str]) -> None:
    """Take the base's tensors out of a bundle's model. The first call for a run writes them."""
    weights = content.tensors["model"]
    hashes = {name: _hash(weights[name]) for name in names if name in weights}
    if not hashes:
        return
    folder = run_dir / FROZEN
    if not folder.exists():
        _write_base(run_dir, weights, hashes)
    stored: dict[str, str] = {}
    with suppress(bundle.DamagedError):  # then this bundle holds everything itself
        stored = bundle.read(folder, only=()).state["hashes"]
    same = {name: digest for name, digest in hashes.items() if stored.get(name) == digest}
    if same:
        content.state[FROZEN] = same
        content.tensors["model"] = {name: x for name, x in weights.items() if name not in same}


def restore_base(run_dir: Path, model: nn.Module, hashes: dict[str, str]) -> bool:
    """Write a lost base again if the model has those very weights, and return whether it has."""
    tensors = state_tensors(model)
    weights = {name: tensors[name].cpu().contiguous().clone() for name in hashes if name in tensors}
    if {name: _hash(weight) for name, weight in weights.items()} != hashes:
        return False
    try:
        _write_base(run_dir, weights, hashes)
    except OSError:
        return False
    return True


def _write_base(run_dir: Path, weights: dict[str, Tensor], hashes: dict[str, str]) -> None:
    base = {name: weights[name] for name in hashes}
    bundle.write(run_dir / FROZEN, Bundle({"hashes": hashes}, {"model": base}))


def widen_for(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Cast to fp32 each half-precision weight that could not hold its saved value.

    Such a weight was unfrozen and trained after the run's start.
    """
    for name, parameter in model.named_parameters():
        saved = weights.get(name)
        if saved is None or parameter.dtype not in trees.HALF_TYPES or is_sharded(parameter):
            continue
        if not torch.equal(saved.to(parameter.dtype).to(saved.dtype), saved):
            parameter.data = parameter.data.float()


def _hash(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()

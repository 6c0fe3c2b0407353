"""One forward and backward pass of a joiner and a transducer loss, in a process of its own.

It reads the inputs from a file, and writes the time, the memory, the losses and the gradients to
another. Each entry imports its own package, since no one environment has them all.
"""

import argparse
import time
from pathlib import Path

import resident
import torch
import torch.nn.functional as F
from torch import Tensor

DURATIONS = [0, 1, 2, 3, 4]
_LEAVES = ("encoded", "predicted", "weight", "bias")
_MATMUL_ROWS = 2048
"""Few enough for the cache, where the matmuls are at their fastest."""

Inputs = dict[str, Tensor]


def halfstep_rnnt(inputs: Inputs) -> Tensor:
    """Compute halfstep's RNN-T losses."""
    from halfstep.ops.transducer import rnnt_losses

    return rnnt_losses(*_halfstep_arguments(inputs))


def halfstep_tdt(inputs: Inputs) -> Tensor:
    """Compute halfstep's TDT losses."""
    from halfstep.ops.transducer import tdt_losses

    return tdt_losses(*_halfstep_arguments(inputs), durations=DURATIONS)


def torchaudio_rnnt(inputs: Inputs) -> Tensor:
    """Compute torchaudio's losses as transformers calls them, in fp32: they take no bf16."""
    from torchaudio.functional import rnnt_loss

    targets = (inputs["labels"], inputs["frames"], inputs["counts"])
    return rnnt_loss(_all_logits(inputs).float(), *targets, blank=0, reduction="none")


def transformers_tdt(inputs: Inputs) -> Tensor:
    """Compute transformers' TDT losses."""
    from transformers.loss.loss_tdt import tdt_loss

    classes = len(inputs["weight"]) - len(DURATIONS)
    heads = _all_logits(inputs).split([classes, len(DURATIONS)], 3)
    targets = (inputs["labels"].long(), inputs["frames"], inputs["counts"])
    return tdt_loss(*heads, *targets, blank_token_id=0, durations=DURATIONS, reduction="none")


LOSSES = {
    loss.__name__: loss for loss in (halfstep_rnnt, halfstep_tdt, torchaudio_rnnt, transformers_tdt)
}


def _halfstep_arguments(inputs: Inputs) -> tuple:
    from halfstep.ops.transducer import Joiner

    joiner = Joiner(inputs["weight"], inputs["bias"], "relu")
    targets = (inputs["frames"], inputs["labels"], inputs["counts"])
    return (inputs["encoded"], inputs["predicted"], joiner, *targets)


def _all_logits(inputs: Inputs) -> Tensor:
    hidden = (inputs["encoded"][:, :, None] + inputs["predicted"][:, None]).relu_()
    return F.linear(hidden, inputs["weight"], inputs["bias"])


def run_loss(name: str, inputs: Inputs) -> dict[str, Tensor]:
    """Return the losses, and the gradients of their sum."""
    leaves = {key: inputs[key].detach().requires_grad_() for key in _LEAVES}
    with torch.autocast("cpu", enabled=inputs["encoded"].dtype == torch.bfloat16):
        losses = LOSSES[name](inputs | leaves)
    losses.sum().backward()
    return {"losses": losses.detach()} | {key: leaf.grad for key, leaf in leaves.items()}


def run_matmuls(inputs: Inputs) -> dict[str, Tensor]:
    """Run the joiner's one forward and two backward matmuls for as many cells, and nothing else."""
    batch, frames, width = inputs["encoded"].shape
    cells = batch * frames * inputs["predicted"].shape[1]
    weight = inputs["weight"].to(inputs["encoded"].dtype)
    block = torch.randn(_MATMUL_ROWS, width).to(weight.dtype)
    for start in range(0, cells, _MATMUL_ROWS):
        hidden = block[: cells - start]
        logits = hidden @ weight.T
        torch.mm(logits, weight)
        torch.mm(logits.T, hidden)
    return {}


def _corner(inputs: Inputs) -> Inputs:
    """Cut out two frames and two labels of one clip."""
    two = torch.tensor([2], dtype=torch.int32)
    return inputs | {
        "encoded": inputs["encoded"][:1, :2],
        "predicted": inputs["predicted"][:1, :3],
        "labels": inputs["labels"][:1, :2],
        "frames": two,
        "counts": two,
    }


def main() -> None:
    """Load the entry's code by a tiny pass, and then measure a whole one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entry", choices=[*LOSSES, "matmuls"])
    parser.add_argument("inputs", type=Path)
    parser.add_argument("outputs", type=Path)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # unlikely cells' gradients would slow a peer's matmuls down

    def run(inputs: Inputs) -> dict[str, Tensor]:
        if arguments.entry == "matmuls":
            return run_matmuls(inputs)
        return run_loss(arguments.entry, inputs)

    inputs = torch.load(arguments.inputs, weights_only=True)
    run(_corner(inputs))
    resident.reset_peak("cpu")
    bytes_before = resident.peak_bytes("cpu")
    start = time.perf_counter()
    results = run(inputs)
    seconds = time.perf_counter() - start
    added_bytes = resident.peak_bytes("cpu") - bytes_before
    torch.save(
        {"seconds": seconds, "added_bytes": added_bytes, "results": results}, arguments.outputs
    )


if __name__ == "__main__":
    main()

"""The processor time that several processes add to a step, for the estimate in the docs.

``measure`` runs this file in a process of its own, from which the ranks are forked.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from ranks import ForkedJob
from timing import Row
from workloads import conformer_and_optimizer, conformer_batch, ctc_loss

from halfstep.engine.step.buckets import make_buckets
from halfstep.engine.step.overlap import Overlap
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import distributed

_SIZES = (2, 8, 16)
_VOTES = 100
_PASSES = 5


def measure() -> list[Row]:
    """Time a vote at rank 0, which adds up all ranks' numbers, and the hooks of a backward pass."""
    found = json.loads(subprocess.check_output([sys.executable, __file__]))
    return [Row(name, f"{seconds * 1e3:.2f} ms") for name, seconds in found.items()]


def _vote(result: Path, rank: int) -> None:
    world = distributed.join(torch.device("cpu"))
    world.barrier()
    start = time.process_time()
    for _ in range(_VOTES):
        world.barrier()
    if rank == 0:
        result.write_text(str((time.process_time() - start) / _VOTES))
    world.barrier()


def _hook_seconds() -> float:
    """Walk the base Conformer's graph, and put the hooks on and take them off."""
    trainable = Trainable(*conformer_and_optimizer())
    parameters = trainable.parameters()
    buckets = make_buckets(trainable, parameters)
    total, _ = ctc_loss(trainable.model, conformer_batch(clips=1, seconds=1.0))
    world = distributed.World()
    overlap = Overlap(world, buckets, parameters, is_on=True, is_void=False, uses_hooks=True)
    start = time.process_time()
    for _ in range(_PASSES):
        with overlap.during_backward(total, torch.ones(()), loss_scale=1.0):
            pass
    return (time.process_time() - start) / _PASSES


def main() -> None:
    """Print the seconds as JSON."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for size in _SIZES:
            result = Path(folder, str(size))
            ForkedJob(size, partial(_vote, result), Path(folder)).wait(200)
            found[f"a vote of {size} ranks: rank 0's processor time"] = float(result.read_text())
    found["base: preparing a backward pass for overlap"] = _hook_seconds()
    print(json.dumps(found))


if __name__ == "__main__":
    main()

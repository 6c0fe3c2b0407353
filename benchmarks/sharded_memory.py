"""A rank's weights, gradients and optimizer state under each sharding, against one process's.

``measure`` starts this file under torchrun. Each rank counts the storage of every tensor that is
alive when an update has been made and its gradients are still there, so flat buffers count too.
"""

import gc
import json
import os
import subprocess
import sys

import torch
from timing import Row
from workloads import conformer_and_optimizer, conformer_batch, ctc_loss

from halfstep import Stepper
from halfstep.runtime import distributed, row_shards
from halfstep.runtime.system import memory

RANKS = 4
_STEPS = 2


def measure() -> list[Row]:
    """Train the base Conformer with AdamW in fp32, and compare the fullest rank's bytes."""
    [alone] = _launch(1, "none")
    rows = [Row("base with AdamW, one process: state", memory.format_bytes(alone["bytes"]))]
    for shard in ("optimizer", "model"):
        ranks = _launch(RANKS, shard)
        most = max(rank["bytes"] for rank in ranks)
        pairs = zip(ranks[0]["losses"], alone["losses"], strict=True)
        error = max(abs(loss / expected - 1) for loss, expected in pairs)
        result = (
            f"{memory.format_bytes(most)}, {most / alone['bytes']:.1%}; "
            f"losses differ by {error:.0e}"
        )
        rows.append(Row(f"--shard {shard}, the fullest of {RANKS} ranks", result))
    return rows


def _launch(ranks: int, shard: str) -> list[dict]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    flags = [f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([*torchrun, *flags, __file__, shard], env=environment)
    return json.loads(output.splitlines()[-1])


def _live_bytes(parameters: list[torch.Tensor]) -> int:
    # Autograd's gradients have no Python object until they are asked for.
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    gc.collect()
    objects = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    return memory.storage_bytes(row_shards.local(tensor) for tensor in [*objects, *gradients])


def _train(shard: str) -> None:
    model, optimizer = conformer_and_optimizer()
    stepper = Stepper(model, optimizer, ctc_loss, "fp32", clip_norm=5.0, seed=0, shard=shard)
    counts = []
    update = optimizer.step

    def update_and_count() -> None:
        update()
        counts.append(_live_bytes(list(model.parameters())))

    optimizer.step = update_and_count
    world = distributed.current()
    losses = []
    for step in range(_STEPS):
        batches = []
        for number in range(world.rank, RANKS, world.size):
            torch.manual_seed(RANKS * step + number)
            batches.append(conformer_batch(clips=1, seconds=1.0))
        losses.append(stepper.step(*batches).loss)
    results = world.all_gather({"bytes": counts[-1], "losses": losses})
    if world.is_main:
        print(json.dumps(results))
    distributed.leave()


if __name__ == "__main__":
    _train(sys.argv[1])

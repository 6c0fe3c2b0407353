"""Time a step under ``Stepper`` and under DistributedDataParallel. torchrun starts this script.

Rank 0 prints halfstep's speedup in each round, as JSON.
"""

import json

from timing import ratios, time_in_turn
from torch.nn.parallel import DistributedDataParallel
from workloads import (
    CONFORMER_CLIP_NORM,
    bare_step,
    conformer_and_optimizer,
    conformer_batch,
    ctc_loss,
)

from halfstep import Stepper
from halfstep.runtime import distributed
from halfstep.runtime.system import hardware

if __name__ == "__main__":
    hardware.tune_process()
    stepper = Stepper(*conformer_and_optimizer(), ctc_loss, "fp32", clip_norm=CONFORMER_CLIP_NORM)
    model, optimizer = conformer_and_optimizer()
    ddp_model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    batch = conformer_batch(clips=4)
    jobs = {
        "halfstep": lambda: stepper.step(batch),
        "ddp": lambda: bare_step(ddp_model, optimizer, batch),
    }
    seconds = time_in_turn(jobs, rounds=8)
    if distributed.current().is_main:
        print(json.dumps(ratios(seconds["ddp"], seconds["halfstep"])))
    distributed.leave()

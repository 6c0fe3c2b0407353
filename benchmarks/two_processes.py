"""Two processes under ``Stepper`` and under stock DistributedDataParallel. Run by torchrun."""

import json

import torch
from common import bare_step, conformer, ctc_loss, in_turn, random_batch, ratios

from halfstep import Stepper
from halfstep.runtime import distributed
from halfstep.runtime.system import hardware

if __name__ == "__main__":
    hardware.tune_process()
    stepper = Stepper(*conformer(), ctc_loss, "fp32", clip_norm=2.0)
    model, optimizer = conformer()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    batch = random_batch(4)
    jobs = {
        "ours": lambda: stepper.step(batch),
        "ddp": lambda: bare_step(wrapped, optimizer, batch),
    }
    seconds = in_turn(jobs, 8)
    if distributed.current().is_first:
        print(json.dumps(ratios(seconds["ddp"], seconds["ours"])))
    distributed.leave()

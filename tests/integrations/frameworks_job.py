"""Run by ``torchrun`` on two processes: each framework with its own DDP, and with halfstep."""

import sys

import torch
import torch.distributed as dist
import transformers
from framework_rig import clips, make_trainer, run_out_of_memory_above, wav2vec2, weights
from lightning_rig import Module, fit

from halfstep.integrations.lightning import Halfstep
from halfstep.integrations.transformers import Trainer

FP32 = {"precision": "fp32"}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_ranks_agree(model):
    by_rank = [None, None]
    dist.all_gather_object(by_rank, weights(model))
    assert_identical(*by_rank)  # which NaN is not


def troubled_model():
    model = wav2vec2()
    if dist.get_rank() == 1:
        run_out_of_memory_above(model.lm_head, rows=2)
    return model


def assert_recovered(guard):
    kinds = {event.kind for event in guard.events}
    assert kinds == {"trial", "data", "memory", "split"}, guard.events
    assert_ranks_agree(guard.model)


def check_trainer(folder):
    settings = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
    theirs = make_trainer(transformers.Trainer, wav2vec2(), clips(12), folder, **settings)
    assert theirs.args.world_size == 2
    theirs.train()
    ours = make_trainer(Trainer, wav2vec2(), clips(12), folder, FP32, **settings)
    ours.train()
    assert_identical(weights(ours.model), weights(theirs.model))
    assert ours.state.log_history[0] == theirs.state.log_history[0]

    settings |= {"per_device_train_batch_size": 4, "save_strategy": "epoch"}
    troubled = make_trainer(Trainer, troubled_model(), clips(16, bad=[5]), folder, **settings)
    troubled.train()
    assert_recovered(troubled.halfstep)
    named = {name for e in troubled.halfstep.events for name in e.details.get("examples", ())}
    assert named == {"clip-5 (train_dataset[5])"}, named


def check_lightning():
    settings = {"devices": 2, "strategy": "ddp_find_unused_parameters_true"}
    theirs = Module(wav2vec2())
    fit(theirs, clips(12), accumulate_grad_batches=2, **settings)
    ours = Module(wav2vec2())
    fit(ours, clips(12), Halfstep("fp32"), accumulate_grad_batches=2, **settings)
    assert_identical(weights(ours), weights(theirs))
    assert ours.seen == theirs.seen

    # All of one rank's first batch is bad, and the step logs with sync_dist.
    callback = Halfstep()
    examples = clips(16, bad=[1, 3, 5, 7, 8])
    settings["use_distributed_sampler"] = False
    own_examples = examples[dist.get_rank() :: 2]
    fit(Module(troubled_model()), own_examples, callback, batch_size=4, shuffle=False, **settings)
    assert_recovered(callback.guard)


if __name__ == "__main__":
    check_trainer(sys.argv[1])
    check_lightning()
    print("All checks passed.")

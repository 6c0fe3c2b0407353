"""Autotuning on a fake GPU that has barely room for training, and the messages when it has none."""

import weakref
from dataclasses import dataclass

import pytest
import torch
from checkpoints import save_ctc
from support import fake_pass_times, mean_loss, mlp, read_jsonl, regression, sgd, sum_loss
from torch import nn

from halfstep import Examples, Loss, Stepper, UsageError
from halfstep.cli.main import main
from halfstep.engine.autotune import precision_trial
from halfstep.engine.step.half_weights import HALF_WEIGHTS
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.system import memory

WIDTH = 128
LAYERS = 12
WEIGHT_BYTES = LAYERS * WIDTH * WIDTH * 4


@dataclass
class Card:
    """The memory of the fake GPU."""

    size: float = 1e9
    used: int = 0

    def allocate(self, owner, size):
        if self.used + size > self.size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.used += size
        weakref.finalize(owner, self.free, size)

    def free(self, size):
        self.used -= size


@pytest.fixture
def card(fake_gpu, monkeypatch, tmp_path):
    """Gives the fake GPU a size. On it bf16 is the fastest precision, and every path gains."""
    from fake_gpu.tensors import Memory

    card = Card()
    initialise = Memory.__init__

    def counted(allocation, timeline, size, has_values):
        initialise(allocation, timeline, size, has_values)
        card.allocate(allocation, size)

    def seconds_of(config):
        return (0.5 if config.precision == "bf16" else 1.0) / (1 + len(config.paths))

    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(precision_trial, "candidates", lambda device: ["fp32", "bf16"])
    monkeypatch.setattr(precision_trial, "matmul_gflops", lambda names, _: dict.fromkeys(names, 1))
    fake_pass_times(monkeypatch, seconds_of)
    with pytest.MonkeyPatch.context() as patch:  # undone before the fake GPU's own patches are
        patch.setattr(Memory, "__init__", counted)
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (card.size, card.size))
        yield card


class Residual(nn.Linear):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


def squares_loss(model, x):
    return Loss(model(x).float().square().sum(), len(x))


def adam_stepper(folder, precision="auto", fused=True):
    """Make a stepper that offers graphs. Fused Adam needs 4 times the weights, and the other 5."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Residual(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))).to("cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=fused, foreach=not fused)
    return Stepper(
        model, optimizer, squares_loss, precision, run_dir=folder, fixed_shapes=lambda _, x: x
    )


@pytest.mark.slow
@pytest.mark.parametrize("weight_sizes", [4.7, 5.7])
def test_the_trial_and_the_recheck_fit_wherever_training_does(
    card, tmp_path, monkeypatch, weight_sizes
):
    card.size = weight_sizes * WEIGHT_BYTES
    monkeypatch.setattr(precision_trial, "RECHECK_EVERY_STEPS", 1)
    with adam_stepper(tmp_path / "run") as stepper:
        for _ in range(2):
            report = stepper.step(torch.randn(4, WIDTH))
            assert report.applied
            assert not report.events
    trial, *speed_events = read_jsonl(tmp_path / "run/events.jsonl")
    assert trial["precision"] == "bf16"
    assert trial["rejected"] == {}
    assert (HALF_WEIGHTS.name in stepper._run.state.paths) == (weight_sizes > 5)
    assert GRAPHS.name not in stepper._run.state.paths
    assert {event["reason"] for event in speed_events if not event["used"]} == {
        "a pass ran out of memory"
    }


@pytest.mark.slow
def test_paths_that_cost_memory_do_not_shrink_the_micro_batches_to_nothing(card, tmp_path):
    card.size = 5.01 * WEIGHT_BYTES  # half-precision weights fit with a few rows
    examples = Examples(torch.randn(64, WIDTH), [1.0] * 64)
    with adam_stepper(tmp_path / "run", "bf16") as stepper:
        micro_batches = next(stepper.batches(examples, batch_seconds=32))
        assert stepper.step(*micro_batches).applied
    assert len(micro_batches) == 1


def test_graphs_give_way_to_an_update_that_is_not_fused(card, tmp_path, monkeypatch):
    stepper = adam_stepper(tmp_path / "run", "fp32", fused=False)
    trainable = stepper._run.runner.trainable
    card.size = 4.1 * WEIGHT_BYTES
    assert trainable.update_would_fit()
    card.size = 3.9 * WEIGHT_BYTES
    assert not trainable.update_would_fit()

    card.size = 1e9
    monkeypatch.setattr(trainable, "update_would_fit", lambda: False)
    with stepper:
        assert stepper.step(torch.randn(4, WIDTH)).applied
    [event] = read_jsonl(tmp_path / "run/events.jsonl")
    assert event["path"] == GRAPHS.name
    assert "no memory for the optimizer's update" in event["reason"]


def test_optimizer_state_that_does_not_fit_gets_one_message(card, tmp_path):
    card.size = 3 * WEIGHT_BYTES
    message = "optimizer's state need 3.15 MB, and the device has room for 2.36 MB"
    with adam_stepper(tmp_path / "run") as stepper, pytest.raises(UsageError, match=message):
        stepper.step(torch.randn(4, WIDTH))


def test_an_update_that_runs_out_of_memory_gets_one_message(card, tmp_path):
    card.size = 4.5 * WEIGHT_BYTES
    stepper = adam_stepper(tmp_path / "run", "fp32", fused=False)
    with stepper, pytest.raises(UsageError, match=r"Memory ran out .* the optimizer's update"):
        stepper.step(torch.randn(4, WIDTH))


@pytest.mark.parametrize("recipe, flag", [("wav2vec2", "--lora"), ("conformer", "--preset")])
@pytest.mark.slow
def test_the_command_names_the_flag_that_saves_memory(recipe, flag, voices, tmp_path, capsys):
    model = ["--from", save_ctc(tmp_path / "model")] if flag == "--lora" else ["--preset", "small"]
    words = ["train", recipe, voices, *model, "--out", tmp_path / "run", "--memory-limit", "10kB"]
    with pytest.raises(SystemExit, match="2"):
        main([str(word) for word in words])
    message = capsys.readouterr().err.splitlines()[-1]
    assert "optimizer's state need" in message
    assert [name for name in ("--lora", "--preset") if name in message] == [flag]


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
        "cuFFT error: CUFFT_INTERNAL_ERROR",
        "GET was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
    ],
)
def test_a_librarys_own_words_for_out_of_memory_split_the_step(words):
    def loss_fn(model, batch):
        if len(batch["x"]) > 4:
            raise RuntimeError(words)
        return sum_loss(model, batch)

    report = sgd(mlp(), loss_fn).step(regression(8))
    assert report.applied
    assert {event.kind for event in report.events} == {"memory"}


def test_words_that_may_mean_something_else_do_so_on_a_gpu_with_room(monkeypatch):
    def loss_fn(model, batch):
        mean_loss(model, batch)
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    monkeypatch.setattr(memory, "_gpus_have_ample_room", lambda: True)
    with pytest.raises(RuntimeError, match="unable to find an engine"):
        sgd(mlp(), loss_fn).step(regression())

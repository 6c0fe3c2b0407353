"""A private name that the installed PyTorch lacks disables only its own feature."""

import ast
import copy
import importlib
import multiprocessing
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from support import assert_same_weights, finish, mean_loss, mlp, regression, sgd, start, torchrun
from torch import nn

from halfstep import UsageError
from halfstep.precision import cpu_matmul, formats
from halfstep.precision.agreement import without_dropout
from halfstep.runtime import torch_compat
from halfstep.runtime.system.hardware import Processor
from halfstep.runtime.system.memory import MemoryCounter

PARTS = [
    importlib.import_module(f"{torch_compat.__name__}.{part.name}")
    for part in pkgutil.iter_modules(torch_compat.__path__)
]


def names_that_are_looked_up():
    """Collect the private names in the strings of torch_compat, so that none is forgotten."""
    names = {"BackendSelect", "AutocastCPU"}
    for part in PARTS:
        for node in ast.walk(ast.parse(Path(part.__file__).read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                names.update(re.findall(r"(?:^|[.:])(_[a-zA-Z]\w+)", node.value))
    return sorted(names)


def forget_look_ups():
    for part in PARTS:
        for value in vars(part).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


@pytest.fixture
def hide(monkeypatch):
    """Gives a function that hides a name from halfstep. PyTorch itself still needs most of them."""
    # The rehearsal's rules are registered once in a process, and later tests need all of them.
    with formats.Numerics("fp16").kernels(nn.Identity(), torch.device("cpu")):
        pass

    def hide_name(hidden):
        def get_attribute(owner, name, default):
            return default if name == hidden else getattr(owner, name, default)

        for part in PARTS:
            monkeypatch.setattr(part, "getattr", get_attribute, raising=False)
        forget_look_ups()

    yield hide_name
    forget_look_ups()


def pretend_processor(monkeypatch, name, *flags):
    for module in (cpu_matmul, formats):
        monkeypatch.setattr(module, "processor", lambda: Processor(name, frozenset(flags)))


def weights_after_training(model):
    """Train a copy in fp32, with clipping, dropout, buffers and a batch that must be undone."""
    torch.manual_seed(0)
    model = copy.deepcopy(model)
    stepper = sgd(model, mean_loss, clip_norm=0.1, activation_checkpointing=True)
    batches = [regression() for _ in range(3)]
    batches[1]["x"][0] = torch.nan
    for batch in batches:
        stepper.step(batch)
    assert stepper.steps >= 2
    return model.state_dict()


@pytest.mark.parametrize("name", names_that_are_looked_up())
def test_fp32_training_gives_the_same_weights_without(name, hide, monkeypatch):
    # On an AMD processor, large matmuls take halfstep's own kernels, in fp32 too.
    pretend_processor(monkeypatch, "AMD", "avx512f")
    monkeypatch.setattr(cpu_matmul, "_ONEDNN_MIN_MULTIPLIES", 1)
    monkeypatch.setattr(cpu_matmul, "_ONEDNN_MIN_WEIGHT_ELEMENTS", 1)
    model = mlp(nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.1)))
    expected = weights_after_training(model)
    hide(name)
    assert_same_weights(weights_after_training(model), expected, tolerance=1e-6)


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("_foreach_mul_", lambda tensors, _: torch_compat.foreach_mul_(tensors, 0.3)),
        ("_foreach_add_", lambda *lists: torch_compat.foreach_add_(*lists, alpha=-0.3)),
        ("_foreach_lerp_", lambda *lists: torch_compat.foreach_lerp_(*lists, weight=0.3)),
        ("_foreach_copy_", torch_compat.foreach_copy_),
        ("_foreach_norm", lambda tensors, _: torch_compat.foreach_norm(tensors)),
        ("_weight_norm", lambda xs, gains: torch_compat.weight_norm(xs[0], gains[0].sum(1, True))),
        (
            "_softmax_backward_data",
            lambda grads, scores: torch_compat.softmax_backward(grads[0], scores[0].softmax(1), 1),
        ),
    ],
)
def test_a_public_equivalent_computes_the_same(name, operation, hide):
    tensors = [torch.randn(3, 4), torch.randn(5)]
    others = [torch.randn(3, 4), torch.randn(5)]
    expected_tensors = copy.deepcopy(tensors)
    expected_result = operation(expected_tensors, others)
    hide(name)
    torch.testing.assert_close(operation(tensors, others), expected_result)
    torch.testing.assert_close(tensors, expected_tensors)


@pytest.mark.parametrize("name", [None, "_parameters", "_buffers", "_non_persistent_buffers_set"])
def test_a_modules_own_tensors_are_found_without(name, hide):
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.zeros(1), persistent=False)
    model = nn.Sequential(norm)
    hide(name)

    assert torch_compat.own_parameters([model]) == []
    assert torch_compat.own_parameters([norm]) == [norm.weight, norm.bias]
    assert torch_compat.modules_with_buffers([model, norm]) == [norm]
    expected = [norm.running_mean, norm.running_var, norm.num_batches_tracked]
    assert torch_compat.persistent_buffers(norm) == expected

    replacement = torch.ones(1)
    torch_compat.set_buffer(norm, "cache", replacement)
    assert torch_compat.own_buffers(norm)["cache"] is replacement
    assert "cache" not in norm.state_dict()


def test_dropout_is_turned_off_without_its_base_class(hide):
    hide("_DropoutNd")
    dropout = nn.AlphaDropout(0.5)
    with without_dropout(dropout):
        assert dropout.p == 0


def test_a_recurrent_cell_is_rehearsed_without_tensor_versions(hide):
    cell = nn.GRUCell(4, 4)
    x = torch.randn(2, 4)
    numerics = formats.Numerics("fp16")

    def rehearsed_output():
        with numerics.kernels(cell, x.device), numerics.forward(x.device):
            return cell(x)

    expected = rehearsed_output()
    hide("_version")
    assert torch.equal(rehearsed_output(), expected)


class Overflows(nn.Module):
    def forward(self, x):
        return x * 1e6 * 1e-6


@pytest.mark.parametrize(
    "name",
    [
        "TorchDispatchMode",
        "_disable_current_modes",
        "_current_autograd_node",
        "_get_sequence_nr",
        "_to_copy",
    ],
)
def test_fp16_recovers_from_an_overflow_without_tracing_and_says_so_once(name, hide, capsys):
    hide(name)
    # At the end of the model, since only tracing sees an overflow that a tanh swallows.
    stepper = sgd(nn.Sequential(mlp(), Overflows()), mean_loss, "fp16")
    for _ in range(3):
        assert stepper.step(regression()).applied
    assert stepper.pinned == {"1"}
    [line] = [line for line in capsys.readouterr().err.splitlines() if "lacks" in line]
    assert line.startswith("Going on without operator tracing")
    assert f"PyTorch {torch.__version__} lacks" in line
    assert name in line


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "name",
    [
        "_dispatch_keyset_full_after",
        "_dispatch_has_kernel_for_dispatch_key",
        "_destroy",
        "BackendSelect",
        "AutocastCPU",
    ],
)
def test_an_emulated_precision_that_was_asked_for_is_refused_without(
    name, precision, hide, monkeypatch
):
    pretend_processor(monkeypatch, "one without half precision")
    hide(name)
    version = re.escape(torch.__version__)
    with pytest.raises(UsageError, match=f"{name} for emulating .* PyTorch {version} lacks it"):
        sgd(mlp(), mean_loss, precision)


def test_native_bf16_goes_on_without_rehearsal(hide, monkeypatch, capsys):
    pretend_processor(monkeypatch, "any", "avx512_bf16")
    hide("_dispatch_has_kernel_for_dispatch_key")
    assert sgd(mlp(), mean_loss, "bf16").step(regression()).applied
    assert capsys.readouterr().err.count("Going on without emulating") == 1


@pytest.mark.parametrize("name", ["TorchDispatchMode", "_disable_current_modes", "_schema"])
def test_a_memory_limit_on_a_cpu_is_refused_but_measuring_is_skipped_without(name, hide, capsys):
    hide(name)
    with pytest.raises(UsageError, match=f"{name} for .* memory on a CPU.*Leave out the memory"):
        sgd(mlp(), mean_loss, memory_limit="1GB").step(regression())

    with MemoryCounter(0, None) as counter:
        torch.zeros(100)
    assert counter.peak == 0
    assert "Going on without measuring" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["SignalException", "ChildFailedError", "parse_args"])
def test_launching_processes_is_refused_without(name, hide):
    hide(name)
    with pytest.raises(UsageError, match=f"{name} for starting several processes"):
        torch_compat.torchrun()


@pytest.mark.parametrize("name", [None, "_workers", "_shutdown_workers"])
def test_a_loaders_workers_end_without(name, hide):
    others = set(multiprocessing.active_children())
    iterator = iter(torch.utils.data.DataLoader(range(10), num_workers=1))
    [worker] = set(multiprocessing.active_children()) - others
    hide(name)
    torch_compat.kill_loader_workers(iterator)
    del iterator
    worker.join(timeout=30)
    assert not worker.is_alive()


# Rank 1 leaves after one collective, and rank 0 reports that its next one fails.
LOSING_A_RANK = """
import os, torch
from halfstep import TrainingError
from halfstep.runtime import distributed, torch_compat

hidden = ("_get_backend", "_get_default_store", "_foreach_copy_")
for part in (torch_compat.lookup, torch_compat.processes):
    part.getattr = lambda owner, name, default: (
        default if name in hidden else getattr(owner, name, default)
    )
world = distributed.join(torch.device("cpu"))
total = torch.ones(3)
world.all_reduce_sum_tensors([total])
assert total.tolist() == [2, 2, 2]
world.barrier()
if world.rank == 1:
    os._exit(0)
try:
    world.barrier()
except TrainingError as error:
    print(error, flush=True)
world.close()
os._exit(0)
"""


@pytest.mark.slow
def test_processes_work_together_and_report_a_loss_without_the_groups_private_names(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(LOSING_A_RANK)
    assert "Lost another process" in finish(torchrun(2, script))


# It deletes the names for real, before halfstep is imported. PyTorch's optimizers import its
# compiler, which reads many of them, so one is made first.
WITH_NAMES_DELETED = """
import importlib, pkgutil, sys, torch
import torch.utils._python_dispatch as dispatch

model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
optimizer = torch.optim.SGD(model.parameters())
optimizer.step()

del dispatch.TorchDispatchMode, dispatch._disable_current_modes
del torch._C._current_autograd_node, torch._C._autograd._get_sequence_nr
del torch._C._dispatch_keyset_full_after, torch._C._dispatch_has_kernel_for_dispatch_key
del torch.nn.modules.dropout._DropoutNd, torch.mps._get_default_mps_generator
for name in dir(torch):
    if name.startswith("_foreach_"):
        delattr(torch, name)

import halfstep

for module in pkgutil.walk_packages(halfstep.__path__, "halfstep."):
    if module.name.split(".")[1] in ("runtime", "precision", "ops", "models", "optim", "engine"):
        importlib.import_module(module.name)

loss_fn = lambda model, x: model(x).square().mean()
with halfstep.Stepper(model, optimizer, loss_fn, clip_norm=0.1, run_dir=sys.argv[1]) as stepper:
    for _ in range(3):
        assert stepper.step(torch.randn(4, 2)).applied
    stepper.save()
"""


@pytest.mark.slow
def test_halfstep_imports_and_trains_with_private_names_deleted(tmp_path):
    finish(start("-c", WITH_NAMES_DELETED, tmp_path))
    assert (tmp_path / "checkpoints" / "step-00000003").is_dir()

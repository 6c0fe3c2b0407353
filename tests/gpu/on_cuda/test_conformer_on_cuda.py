"""The Conformer's Triton kernels on a GPU, where races and half precision can show."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from workloads import recipe_stepper

from halfstep.models.conformer import Conformer
from halfstep.models.subsampling import input_length
from halfstep.ops.dropout import Dropout
from halfstep.ops.norm import add_norm
from halfstep.ops.packing import Packing
from halfstep.precision.agreement import without_dropout
from halfstep.precision.formats import Numerics, has_hardware
from halfstep.recipes.conformer.presets import PRESETS
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.cuda import kernels
from halfstep.runtime.cuda.graphs import GRAPHS

KERNELS = kernels.KERNEL_PATHS
REFERENCE = frozenset()


@pytest.fixture
def device(cuda_rig):
    reason = kernels.unavailable_reason(cuda_rig.device)
    if reason:
        pytest.skip(reason)
    return cuda_rig.device


def output_and_gradients(model, compute, precision, paths, device):
    """Run ``compute()`` under a fixed seed, and give its result and each parameter's gradient."""
    if not has_hardware(precision, device):
        pytest.skip(f"this GPU has no {precision}")
    numerics = Numerics(precision)
    torch.manual_seed(0)
    with fast_paths.enabled(paths), numerics.kernels(model, device):
        with numerics.forward(device):
            output = compute()
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        gradients = torch.autograd.grad(output, list(model.parameters()), noise.to(device) / 8)
    return [output.detach(), *gradients]


def errors(results, exact):
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)])


@pytest.mark.parametrize(
    ("preset", "precision"), [("base", "bf16"), ("base", "tf32"), ("small", "fp16")]
)
def test_the_kernels_are_as_exact_as_pytorchs_and_repeat(device, record_finding, preset, precision):
    config = replace(PRESETS[preset].config, layers=2)
    model = Conformer(config, classes=30).to(device)
    packing = Packing.fixed([1, 64, 65, *range(297, 40, -13)])
    packing = trees.map_tensors(lambda tensor: tensor.to(device), packing)
    features = torch.randn(packing.batch, input_length(packing.time), config.bands, device=device)

    def run(precision, paths):
        return output_and_gradients(
            model, lambda: model(features, packing)[0], precision, paths, device
        )

    with without_dropout(model):
        exact = run("fp32", REFERENCE)
        allowed = errors(run(precision, REFERENCE), exact)
        found = errors(run(precision, KERNELS), exact)
    record_finding(f"largest error {found.max():.2%}, and {allowed.max():.2%} without kernels")
    assert (found < 2 * allowed + 0.005).all()
    assert all(map(torch.equal, run(precision, KERNELS), run(precision, KERNELS)))


@pytest.mark.parametrize(("width", "post_norm"), [(768, True), (1280, False)])
def test_wide_norms(device, width, post_norm):
    model = nn.ParameterList(torch.randn(2, 3001, width))
    model.norm = nn.LayerNorm(width)
    model.to(device)

    def compute():
        normed = add_norm(
            model.norm, model[0], model[1].half(), reader=nn.Identity(), post_norm=post_norm
        )
        return normed.residual + normed.output

    found = output_and_gradients(model, compute, "fp16", KERNELS, device)
    assert (
        errors(found, output_and_gradients(model, compute, "fp32", REFERENCE, device)).max() < 1e-3
    )


def test_dropout_drops_its_share_and_the_same_elements_both_ways(device):
    x = torch.ones(1 << 22, device=device, requires_grad=True)
    with fast_paths.enabled(KERNELS):
        output = Dropout(0.1).after_activation("gelu", x)
    output.sum().backward()
    assert (output == 0).float().mean().item() == pytest.approx(0.1, abs=1e-3)
    assert torch.equal(output == 0, x.grad == 0)


@pytest.mark.parametrize("name", ["conformer", "conformer-mmi", "conformer-rnnt"])
def test_a_deterministic_run_keeps_its_graphs_and_repeats(cuda_rig, device, record_finding, name):
    def train():
        torch.manual_seed(0)
        recipe = cuda_rig.recipe(name, preset="small")
        with recipe_stepper(recipe, "fp16", 0.1, deterministic=True, seed=0) as stepper:
            for micro_batches in stepper.batches(recipe.data, batch_seconds=100, steps=5):
                stepper.step(*micro_batches)
        return recipe.model.state_dict(), set(stepper._run.state.paths)

    first, paths = train()
    second, _ = train()
    record_finding(", ".join(sorted(paths)))
    assert paths >= {GRAPHS.name, kernels.TRITON.name}
    torch.testing.assert_close(second, first, atol=0, rtol=0)

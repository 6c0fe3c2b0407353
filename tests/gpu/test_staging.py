"""A checkpoint's way from a GPU to the host, on the fake GPU, which raises on a race."""

import pytest
import torch
from fake_gpu import GPU
from safetensors.torch import load_file, save_file

from halfstep.checkpoint import staging
from halfstep.checkpoint.staging import Staging


def state():
    return {
        "model": {
            "weight": torch.randn(5, 3).to(GPU).t(),
            "count": torch.tensor(7).to(GPU),
            "bias": torch.randn(4).to(GPU),
            "empty": torch.zeros(0).to(GPU),
        },
        "optimizer": {"weight": torch.randn(9).to(GPU), "step": torch.tensor(3.0)},
    }


@pytest.mark.parametrize("may_use_gpu_memory", [True, False])
def test_the_host_does_not_wait_and_a_later_update_does_not_reach_the_copy(
    fake_gpu, monkeypatch, tmp_path, may_use_gpu_memory
):
    monkeypatch.setattr(staging, "_BLOCK_BYTES", 80)
    files = state()
    del files["model"]["empty"]
    expected = {
        stem: {name: x.to("cpu", copy=True) for name, x in tensors.items()}
        for stem, tensors in files.items()
    }
    with fake_gpu.counting() as counts:
        copies = Staging(GPU).copy(files, may_use_gpu_memory)
    assert not counts.waits
    for tensors in files.values():
        for tensor in tensors.values():
            tensor.add_(1)

    copies.wait()
    for stem, tensors in copies.tensors.items():
        save_file(tensors, tmp_path / stem)
        torch.testing.assert_close(load_file(tmp_path / stem), expected[stem], rtol=0, atol=0)


def test_the_pinned_memory_is_used_again_until_the_tensors_change(fake_gpu):
    stage = Staging(GPU)

    def copy_of_bias(files):
        copies = stage.copy(files, may_use_gpu_memory=True)
        copies.wait()
        return copies.tensors["model"]["bias"]

    first = copy_of_bias(state())
    assert copy_of_bias(state()) is first
    grown = state()
    grown["model"]["bias"] = torch.ones(6).to(GPU)
    assert copy_of_bias(grown).tolist() == [1] * 6


def test_a_checkpoint_that_would_pin_too_much_goes_to_ordinary_memory(fake_gpu, monkeypatch):
    monkeypatch.setattr(staging, "_host_bytes", lambda: 100)
    files = state()
    bias = Staging(GPU).copy(files, may_use_gpu_memory=True).tensors["model"]["bias"]
    assert not bias.is_pinned()
    assert bias.tolist() == files["model"]["bias"].tolist()

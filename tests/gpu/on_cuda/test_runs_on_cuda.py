"""What a run does around its steps on a GPU: its defaults, its checkpoints, and using its model."""

import json

import pytest
import torch
from jobs import make_corpus

from halfstep.checkpoint import bundle
from halfstep.checkpoint.staging import Staging


@pytest.mark.parametrize("by_snapshot", [True, False], ids=["by_snapshot", "directly"])
def test_a_checkpoint_is_whole_though_training_goes_on(rig, by_snapshot):
    elements = 40_000_000 if rig.is_gpu else 100
    weights = {str(number): torch.zeros(elements, device=rig.device) for number in range(3)}
    staging = Staging(rig.device)
    for step in range(2):
        copies = staging.copy({"model": weights}, may_use_gpu_memory=by_snapshot)
        for weight in reversed(weights.values()):
            weight.add_(1)
        copies.wait()
        assert all(copy.eq(step).all() for copy in copies.tensors["model"].values())
    small = staging.copy({"model": {name: x[:3] for name, x in weights.items()}}, by_snapshot)
    small.wait()
    bundle.write(rig.folder / "saved", bundle.Bundle({}, small.tensors))
    assert bundle.read(rig.folder / "saved").tensors["model"]["2"].tolist() == [2, 2, 2]


def test_a_run_scores_alike_in_its_own_precision_and_in_fp32(cuda_rig, cli, record_finding):
    corpus = make_corpus(cuda_rig.folder / "tones", 60)
    run = cuda_rig.folder / "run"
    status, _, messages = cli(
        "train", "conformer", corpus, "--out", run, "--steps", 150, "--precision", "bf16"
    )
    assert status == 0, messages
    assert "the preset is small" in messages
    assert "again in fp32" not in messages

    _, output, messages = cli("evaluate", run, corpus, "--json")
    assert "in bf16, as it was trained" in messages
    in_half = json.loads(output)
    in_fp32 = json.loads(cli("evaluate", run, corpus, "--json", "--precision", "fp32")[1])
    record_finding(f"loss {in_half['loss']:.5f} in bf16 and {in_fp32['loss']:.5f} in fp32")
    assert in_half["loss"] != in_fp32["loss"]
    assert in_half["loss"] == pytest.approx(in_fp32["loss"], rel=0.05, abs=0.01)

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "max_duration"), [("speaker-encoder", 4), ("wavernn", 0.07), ("tacotron", 5)]
)
def test_b6_two_processes_train_and_validate_as_one_does(voices, tmp_path, recipe, max_duration):
    def train(devices):
        command = [sys.executable, "-m", "halfstep", "train", recipe, voices, "--valid", voices]
        command += ["--preset=tiny", "--steps=4", "--precision=fp32", "--lr=1e-4", "--workers=0"]
        command += [f"--max-duration={max_duration}", f"--devices={devices}"]
        subprocess.run([*command, "--out", run := tmp_path / str(devices)], check=True, timeout=200)
        lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
        return lines, load_file(run / "best/model.safetensors")

    (one, first), (two, second) = train(1), train(2)
    assert two[0]["processes"] == 2
    for name in ("loss", "grad_norm", "audio_seconds"):
        assert [line[name] for line in two[:-1]] == pytest.approx(
            [line[name] for line in one[:-1]], 1e-3
        )
    if recipe == "speaker-encoder":  # the others' running batch statistics are rank 0's
        assert two[-1] == pytest.approx(one[-1], 1e-3) and two[-1]["valid_trials"] == 780
        torch.testing.assert_close(second, first, atol=1e-5, rtol=0)
    else:
        assert two[-1]["valid_loss"] == pytest.approx(one[-1]["valid_loss"], 0.02)

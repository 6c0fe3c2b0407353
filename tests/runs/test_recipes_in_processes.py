"""The speaker encoder, the vocoders and Tacotron on two processes, against one."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file


def train(recipe, corpus, run, max_duration, devices):
    """Train for four steps, and give the lines of ``metrics.jsonl``."""
    command = [sys.executable, "-m", "halfstep", "train", recipe, corpus, "--valid", corpus]
    command += ["--preset=tiny", "--steps=4", "--precision=fp32", "--lr=1e-4", "--workers=0"]
    command += [f"--max-duration={max_duration}", f"--devices={devices}", "--out", run]
    subprocess.run(command, check=True, timeout=200)
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "max_duration"),
    [
        ("speaker-encoder", 4),
        ("wavernn", 0.07),
        ("hifigan", 0.4),
        ("tacotron", 5),
        ("vits", 2),
    ],
)
def test_two_processes_train_and_validate_as_one_does(voices, tmp_path, recipe, max_duration):
    *steps_of_one, scores_of_one = train(recipe, voices, tmp_path / "one", max_duration, devices=1)
    *steps_of_two, scores_of_two = train(recipe, voices, tmp_path / "two", max_duration, devices=2)

    assert steps_of_two[0]["processes"] == 2
    for name in ("loss", "grad_norm", "audio_seconds"):
        expected = [step[name] for step in steps_of_one]
        assert [step[name] for step in steps_of_two] == pytest.approx(expected, rel=1e-3)

    if recipe == "speaker-encoder":
        assert scores_of_two == pytest.approx(scores_of_one, rel=1e-3)
        assert scores_of_two["valid_trials"] == 780
        weights_of_one = load_file(tmp_path / "one/best/model.safetensors")
        weights_of_two = load_file(tmp_path / "two/best/model.safetensors")
        torch.testing.assert_close(weights_of_two, weights_of_one, atol=1e-5, rtol=0)
    elif recipe in ("hifigan", "vits"):
        assert scores_of_two == pytest.approx(scores_of_one, rel=1e-3)
    else:  # these have batch norms, whose running statistics are those of rank 0 alone
        assert scores_of_two["valid_loss"] == pytest.approx(scores_of_one["valid_loss"], rel=0.02)

"""The transducer losses' memory and time, against peers and against the joiner's own matmuls."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from timing import Row, median_and_range, order_of_round, ratios
from torch import Tensor, nn

from halfstep.runtime.system.hardware import processor

_CLIPS = 30
_FRAMES = 375
_LABELS = 60
_UNITS = 500
_WIDTH = 512
_TDT_DURATIONS = 5

_SCRIPT = Path(__file__).parent / "peers/transducer_pass.py"


class _Pass(NamedTuple):
    """What the script measured and computed."""

    seconds: float
    added_bytes: float
    results: dict[str, Tensor]


def measure(torchaudio_python: str, rounds: int, clips: int = _CLIPS) -> list[Row]:
    """Compare RNN-T in fp32 and in bf16, and TDT, whose peer is slow, once in fp32."""
    rnnt = {
        "halfstep_rnnt": sys.executable,
        "torchaudio_rnnt": torchaudio_python,
        "matmuls": sys.executable,
    }
    rows = _compare("RNN-T in fp32", rnnt, _draw(clips, _UNITS, torch.float32), rounds)
    if processor().has_matmul_instructions(torch.bfloat16):
        rows += _compare("RNN-T in bf16", rnnt, _draw(clips, _UNITS, torch.bfloat16), rounds)
    tdt = dict.fromkeys(["halfstep_tdt", "transformers_tdt", "matmuls"], sys.executable)
    inputs = _draw(clips, _UNITS + _TDT_DURATIONS, torch.float32)
    return rows + _compare("TDT in fp32", tdt, inputs, rounds=1)


def _draw(clips: int, outputs: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """Draw the inputs of an untrained joiner, whose paths are spread widely, without padding."""
    torch.manual_seed(0)
    layer = nn.Linear(_WIDTH, outputs)
    return {
        "encoded": torch.randn(clips, _FRAMES, _WIDTH).to(dtype),
        "predicted": torch.randn(clips, _LABELS + 1, _WIDTH).to(dtype),
        "weight": layer.weight.detach(),
        "bias": layer.bias.detach(),
        "labels": torch.randint(1, _UNITS, (clips, _LABELS), dtype=torch.int32),
        "frames": torch.full((clips,), _FRAMES, dtype=torch.int32),
        "counts": torch.full((clips,), _LABELS, dtype=torch.int32),
    }


def _compare(
    title: str, pythons: dict[str, str], inputs: dict[str, Tensor], rounds: int
) -> list[Row]:
    """Run halfstep's entry, the peer's and the matmuls in turn, each by its own Python."""
    passes: dict[str, list[_Pass]] = {entry: [] for entry in pythons}
    with tempfile.TemporaryDirectory() as folder:
        inputs_path = Path(folder, "inputs.pt")
        outputs_path = Path(folder, "outputs.pt")
        torch.save(inputs, inputs_path)
        for round_number in range(rounds):
            for entry in order_of_round(pythons, round_number):
                command = [pythons[entry], _SCRIPT, entry, inputs_path, outputs_path]
                subprocess.run(command, check=True)
                passes[entry].append(_Pass(**torch.load(outputs_path, weights_only=True)))

    ours, peers, _ = passes.values()
    our_seconds, peer_seconds, matmul_seconds = (
        [one.seconds for one in series] for series in passes.values()
    )
    our_bytes = max(one.added_bytes for one in ours)
    peer_bytes = min(one.added_bytes for one in peers)
    differences = {
        name: float((ours[0].results[name] - theirs).float().norm() / theirs.float().norm())
        for name, theirs in peers[0].results.items()
    }
    loss_difference = differences.pop("losses")
    return [
        Row(f"{title}: MB", f"{our_bytes / 1e6:.0f}, and the peer's {peer_bytes / 1e6:.0f}"),
        Row(f"{title}: seconds", median_and_range(our_seconds)),
        Row(
            f"{title}: speed against the peer", median_and_range(ratios(peer_seconds, our_seconds))
        ),
        Row(
            f"{title}: time over the matmuls'",
            median_and_range(ratios(our_seconds, matmul_seconds)),
        ),
        Row(
            f"{title}: difference from the peer",
            f"{loss_difference:.0e} in the losses, {max(differences.values()):.0e} in a gradient",
        ),
    ]

"""Tiny VITS voices, and running Piper itself, which is GPL and so never imported here."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import ROOT

from halfstep.checkpoint import bundle
from halfstep.data.text.piper_symbols import PiperSymbols
from halfstep.models.hifigan.generator import GeneratorConfig
from halfstep.models.vits import VitsConfig
from halfstep.recipes import registry
from halfstep.recipes.store.config import RunConfig
from halfstep.recipes.vits.description import Description, piper_mels

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is missing")

TINY = VitsConfig(
    symbols=170,
    latent=6,
    width=8,
    hidden=12,
    layers=1,
    duration_width=8,
    duration_flows=2,
    flows=2,
    flow_layers=2,
    posterior_width=8,
    decoder=GeneratorConfig(
        channels=8,
        factors=(8, 4),
        upsampling_kernels=(16, 8),
        block_type=2,
        block_kernels=(3, 5),
        block_dilations=((1, 2), (2, 6)),
    ),
)


def tiny_description(*, espeak=False, speakers=()):
    front_end = PiperSymbols.of_phonemes("en-us")
    if not espeak:
        front_end = PiperSymbols.of_letters("en").extended([list("abcdefghijklmnoprstuvwy ,.")])
    config = replace(TINY, speakers=len(speakers), speaker_width=4) if speakers else TINY
    mels = piper_mels(16_000, config.hop)
    return Description(config=config, front_end=front_end, mels=mels, speakers=speakers)


def random_model(description):
    """Make a VITS whose flows are not the identity, as they are in a new one."""
    torch.manual_seed(0)
    model = description.make_model().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def write_voice(folder, description):
    """Write a model folder with random weights."""
    bundle.write(folder, bundle.Bundle({}, {"model": random_model(description).state_dict()}))
    options = registry.options_for("vits", {"preset": "tiny"})
    RunConfig.of(folder, "vits", options, default_epochs=1, hardware={}).write()
    for name, content in description.to_files().items():
        (folder / name).write_bytes(content)
    return folder


def piper_folder():
    folder = Path(os.environ.get("HALFSTEP_PIPER") or ROOT / ".venv/piper")
    if not (folder / "piper").is_dir():
        pytest.skip("Piper is missing. `make test-all` installs it.")
    return folder


def run_piper(*arguments, given=None):
    """Run Python with Piper on its path, and give what it prints."""
    ended = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(piper_folder())},
        input=json.dumps(given),
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout

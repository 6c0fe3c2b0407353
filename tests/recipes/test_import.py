"""Importing other projects' checkpoints."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from foreign import adam, first_fatchord, nvidia, wavernn
from safetensors.torch import load_file

from halfstep import Options
from halfstep.recipes import registry


@pytest.fixture
def imported(cli, tmp_path):
    def run(content, *flags, name="checkpoint"):
        torch.save(content, tmp_path / name, _use_new_zipfile_serialization=False)
        return cli("import", tmp_path / name, "--out", tmp_path / "model", *flags)

    return run


def test_step_optimizer_state_and_strays_are_carried_over_or_reported(imported, tones, tmp_path):
    weights = nvidia()
    wrapped = {f"module.{k}": v.half() for k, v in weights.items()}
    content = {"iteration": 500, "state_dict": wrapped, "optimizer": adam(weights), "notes": "x"}
    status, out, _ = imported(content)
    assert status == 0 and "at step 500" in out and out.endswith("Could not place: notes\n")
    tones.with_name("umlauts.csv").write_text(tones.read_text().replace(",do", ",dö"))
    options = Options(data=(tones.with_name("umlauts.csv"),), start_from=tmp_path / "model")
    recipe = registry.build("tacotron2", options)
    model, state = recipe.model, recipe.optimizer.state
    assert torch.equal(model.stop.weight, weights["decoder.gate_layer.linear_layer.weight"].half())
    assert state[model.embedding.weight]["exp_avg"].shape == (149, 8) and len(state) == 36
    assert (state[model.encoder_rnn.weight_hh_l0]["exp_avg"] == 6).all()
    assert state[model.stop.bias]["step"] == 40 and not model.masked


@pytest.mark.parametrize(
    ("make", "facts"),
    [
        (lambda: {"state_dict": nvidia(149, True)}, {"decoder_drives_attention": True, "r": 1}),
        (lambda: first_fatchord(5), {"filters": 0, "stop_threshold": -3.8, "r": 5}),
        (lambda: first_fatchord(20) | {"r": torch.tensor(3)}, {"most_r": 20, "r": 3}),
        (lambda: first_fatchord(20) | {"r": torch.tensor(0)}, {"r": 2}),
    ],
)
@pytest.mark.slow
def test_the_old_layouts_speak_and_train(cli, imported, tones, tmp_path, make, facts):
    content, model = make(), tmp_path / "model"
    weights = content.get("state_dict", content)
    weights["postnet.extra"] = torch.ones(1)
    assert "Could not place: postnet.extra" in imported(content)[1]
    shape = json.loads((model / "model.json").read_text())["shape"]
    assert (
        facts.items()
        <= (shape | {"r": int(load_file(model / "model.safetensors")["reduction"])}).items()
    )
    assert cli("speak", model, "Hi", "--out", tmp_path / "a.wav")[0] == 0
    recipe = "tacotron2" if "state_dict" in content else "tacotron"
    flags = ["--steps=1", "--batch-seconds=3", "--precision=fp32", "--out", tmp_path / "run"]
    assert cli("train", recipe, tones, "--from", model, *flags)[0] == 0


def test_a_vocoder_in_a_zip_with_its_optimizer_beside_it(cli, tones, tmp_path):
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        for name, content in {"weights": (weights := wavernn()), "optim": adam(weights)}.items():
            with archive.open(f"latest_{name}.pyt", "w") as file:
                torch.save(content, file)
    out = cli("import", tmp_path / "both.zip", "--out", tmp_path / "model")[1]
    assert "SV2TTS's WaveRNN, RAW, at step 9" in out and "state for 24 parameters" in out
    clip = tones.with_name("clip0.wav")
    assert cli("vocode", tmp_path / "model", clip, "--out", tmp_path / "a.wav")[0] == 0


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: {"state_dict": nvidia(), "hparams": Trap()}, "pickled code"),
        (lambda: {"a": torch.ones(1)}, "is none of NVIDIA's"),
        (lambda: adam(nvidia()), "an optimizer's state"),
        (lambda: nvidia(90), "--symbols FILE"),
        (lambda: {k: v for k, v in nvidia().items() if "gate" not in k}, "'stop.weight' is not in"),
        (lambda: {k: v / 0 for k, v in nvidia().items()}, "NaN or infinite"),
        (lambda: wavernn((4, 8, 8)), "makes 256 samples a frame"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_name(imported, tmp_path, monkeypatch, make, cause):
    monkeypatch.chdir(tmp_path)
    status, _, said = imported(make())
    assert status == 2 and cause in said and [p.name for p in tmp_path.iterdir()] == ["checkpoint"]


def test_a_file_that_is_cut_short_is_named(cli, tmp_path):
    torch.save(nvidia(), path := tmp_path / "checkpoint")
    path.write_bytes(path.read_bytes()[:9000])
    assert "cut short" in cli("import", path, "--out", tmp_path / "model")[2]

"""Importing other projects' checkpoints."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from foreign import adam_state, first_fatchord, ge2e, nvidia, wavernn
from safetensors.torch import load_file

from halfstep import Options
from halfstep.recipes import building


@pytest.fixture
def run_import(cli, tmp_path):
    """Saves a checkpoint in PyTorch's old format, and imports it into ``tmp_path / "model"``."""

    def run(content, *flags):
        path = tmp_path / "checkpoint"
        torch.save(content, path, _use_new_zipfile_serialization=False)
        return cli("import", path, "--out", tmp_path / "model", *flags)

    return run


def test_step_and_optimizer_state_are_kept_and_other_entries_named(run_import, tones, tmp_path):
    weights = nvidia()
    checkpoint = {
        "iteration": 500,
        "state_dict": {f"module.{key}": weight.half() for key, weight in weights.items()},
        "optimizer": adam_state(weights),
        "notes": "x",
    }
    status, out, _ = run_import(checkpoint)
    assert status == 0
    assert "at step 500" in out
    assert out.endswith("Could not place: notes\n")

    with_new_symbol = shutil.copytree(tones.parent, tmp_path / "clips") / "umlauts.csv"
    with_new_symbol.write_text(tones.read_text().replace(",do", ",dö"))
    options = Options(data=(with_new_symbol,), start_from=tmp_path / "model")
    recipe = building.build("tacotron2", options)
    model = recipe.model
    assert not model.masked
    assert torch.equal(model.stop.weight, weights["decoder.gate_layer.linear_layer.weight"].half())
    state = recipe.optimizer.state
    assert len(state) == 36
    assert state[model.embedding.weight]["exp_avg"].shape == (148 + 1, 8)
    assert (state[model.encoder_rnn.weight_hh_l0]["exp_avg"] == 6).all()  # its place in the order
    assert state[model.stop.bias]["step"] == 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "make_checkpoint", "expected_config", "expected_r"),
    [
        pytest.param(
            "tacotron2",
            lambda: {"state_dict": nvidia(symbols=149, old_wiring=True)},
            {"decoder_drives_attention": True},
            1,
            id="early-nvidia",
        ),
        pytest.param(
            "tacotron",
            lambda: first_fatchord(max_r=5),
            {"filters": 0, "stop_threshold": -3.8},
            5,
            id="fatchord-without-r",
        ),
        pytest.param(
            "tacotron",
            lambda: first_fatchord(max_r=20) | {"r": torch.tensor(3)},
            {"most_r": 20},
            3,
            id="fatchord-with-r",
        ),
        pytest.param(
            "tacotron",
            lambda: first_fatchord(max_r=20) | {"r": torch.tensor(0)},
            {"most_r": 20},
            2,
            id="fatchord-with-unset-r",
        ),
    ],
)
def test_the_old_layouts_speak_and_train(
    cli, run_import, tones, tmp_path, recipe, make_checkpoint, expected_config, expected_r
):
    checkpoint = make_checkpoint()
    weights = checkpoint.get("state_dict", checkpoint)
    weights["postnet.extra"] = torch.ones(1)
    _, out, _ = run_import(checkpoint)
    assert "Could not place: postnet.extra" in out

    model = tmp_path / "model"
    config = json.loads((model / "model.json").read_text())["shape"]
    assert {name: config[name] for name in expected_config} == expected_config
    assert load_file(model / "model.safetensors")["reduction"] == expected_r
    assert cli("speak", model, "Hi", "--out", tmp_path / "speech.wav")[0] == 0
    flags = ["--steps=1", "--batch-seconds=3", "--precision=fp32", "--out", tmp_path / "run"]
    assert cli("train", recipe, tones, "--from", model, *flags)[0] == 0


def test_a_vocoder_is_read_from_a_zip_with_its_optimizer_beside_it(cli, tones, tmp_path):
    weights = wavernn()
    members = {"latest_weights.pyt": weights, "latest_optim.pyt": adam_state(weights)}
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        for name, content in members.items():
            with archive.open(name, "w") as file:
                torch.save(content, file)
    _, out, _ = cli("import", tmp_path / "both.zip", "--out", tmp_path / "model")
    assert "SV2TTS's WaveRNN, RAW, at step 9" in out
    assert "state for 24 parameters" in out
    clip = tones.with_name("clip0.wav")
    assert cli("vocode", tmp_path / "model", clip, "--out", tmp_path / "speech.wav")[0] == 0


def test_a_changed_symbol_table_is_read_in_the_given_encoding(run_import, tmp_path):
    table = ["_", "a", "ż", "ł"]
    table_file = tmp_path / "symbols.json"
    table_file.write_bytes(json.dumps(table, ensure_ascii=False).encode("mac_latin2"))
    flags = ["--symbols", table_file, "--encoding=mac_latin2"]
    assert run_import(nvidia(symbols=len(table)), *flags)[0] == 0
    symbols = json.loads((tmp_path / "model/model.json").read_text())["symbols"]
    assert symbols["table"] == table
    assert symbols["language"] == "other"


@pytest.mark.parametrize(
    ("make_checkpoint", "flag", "subject"),
    [
        (nvidia, "--linear", "--linear"),
        (nvidia, "--encoder=somewhere", "--encoder"),
        (ge2e, "--hop=200", "A mel setting"),
    ],
)
def test_a_flag_for_another_kind_of_model_is_refused(run_import, make_checkpoint, flag, subject):
    status, _, messages = run_import(make_checkpoint(), flag)
    assert status == 2
    assert f"{subject} means nothing for" in messages


class MakesAFileWhenUnpickled:
    """Shows whether code in a checkpoint has been run."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def nvidia_without_gate():
    return {key: weight for key, weight in nvidia().items() if "gate" not in key}


@pytest.mark.parametrize(
    ("make_checkpoint", "cause"),
    [
        (lambda: {"state_dict": nvidia(), "hparams": MakesAFileWhenUnpickled()}, "pickled code"),
        (lambda: {"a": torch.ones(1)}, "is none of NVIDIA's"),
        (lambda: adam_state(nvidia()), "an optimizer's state"),
        (lambda: nvidia(symbols=90), "--symbols FILE"),
        (nvidia_without_gate, "'stop.weight' is not in"),
        (lambda: {key: weight / 0 for key, weight in nvidia().items()}, "NaN or infinite"),
        (lambda: wavernn(factors=(4, 8, 8)), "makes 256 samples a frame"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_its_cause(
    run_import, tmp_path, monkeypatch, make_checkpoint, cause
):
    monkeypatch.chdir(tmp_path)
    status, _, messages = run_import(make_checkpoint())
    assert status == 2
    assert cause in messages
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]


def test_a_file_that_is_cut_short_is_refused(cli, tmp_path):
    path = tmp_path / "checkpoint"
    torch.save(nvidia(), path)
    path.write_bytes(path.read_bytes()[:9000])
    status, _, messages = cli("import", path, "--out", tmp_path / "model")
    assert status == 2
    assert "cut short" in messages

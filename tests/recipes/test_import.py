"""Checkpoints in other projects' layouts, made here from those layouts' description."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from halfstep import Options
from halfstep.recipes import registry


def weights_of(**modules):
    """Keys are written with ``__`` for a dot. Batch norms lack a count, as old PyTorch's did."""
    return {
        f"{name.replace('__', '.')}.{key}": value
        for name, module in modules.items()
        for key, value in module.state_dict().items()
        if key != "num_batches_tracked"
    }


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def nvidia(symbols=148, old_wiring=False):
    layers = {
        "prenet__layers__0": linear(80, 6),
        "prenet__layers__1": linear(6, 6),
        "attention_layer__query_layer": linear(10, 4),
        "attention_layer__memory_layer": linear(8, 4),
        "attention_layer__v": linear(4, 1),
        "attention_layer__location_layer__location_dense": linear(2, 4),
        "linear_projection": nn.Linear(20, 80),
        "gate_layer": nn.Linear(20, 1),
    }
    return weights_of(
        embedding=nn.Embedding(symbols, 8),
        encoder__convolutions__0__0__conv=nn.Conv1d(8, 8, 5),
        encoder__convolutions__0__1=nn.BatchNorm1d(8),
        encoder__lstm=nn.LSTM(8, 4, bidirectional=True),
        decoder__attention_rnn=nn.LSTMCell(20 if old_wiring else 14, 10),
        decoder__decoder_rnn=nn.LSTMCell(14 if old_wiring else 18, 12),
        decoder__attention_layer__location_layer__location_conv__conv=nn.Conv1d(
            2, 2, 5, bias=False
        ),
        **{f"decoder__{name}__linear_layer": layer for name, layer in layers.items()},
        postnet__convolutions__0__0__conv=nn.Conv1d(80, 80, 5),
        postnet__convolutions__0__1=nn.BatchNorm1d(80),
    )


def cbhg(name, inputs):
    units = {
        "conv1d_bank__0": (inputs, 4, 1),
        "conv_project1": (4, 4, 3),
        "conv_project2": (4, inputs, 3),
    }
    modules = {f"{k}__conv": nn.Conv1d(*sizes, bias=False) for k, sizes in units.items()}
    modules |= {f"{k}__bnorm": nn.BatchNorm1d(sizes[1]) for k, sizes in units.items()}
    modules |= {"highways__0__W1": nn.Linear(4, 4), "highways__0__W2": nn.Linear(4, 4)}
    modules |= {"pre_highway": linear(inputs, 4)} if inputs != 4 else {}
    return {
        f"{name}__{k}": m for k, m in (modules | {"rnn": nn.GRU(4, 4, bidirectional=True)}).items()
    }


def first_fatchord(most_r):
    """Without a location term, a stop threshold or ``decoder.r``."""
    return {"step": torch.tensor([7000])} | weights_of(
        encoder__embedding=nn.Embedding(148, 6),
        encoder__pre_net__fc1=nn.Linear(6, 6),
        encoder__pre_net__fc2=nn.Linear(6, 4),
        **cbhg("encoder__cbhg", 4),
        encoder_proj=linear(8, 8),
        decoder__prenet__fc1=nn.Linear(80, 6),
        decoder__prenet__fc2=nn.Linear(6, 4),
        decoder__attn_net__W=linear(8, 8),
        decoder__attn_net__v=linear(8, 1),
        decoder__attn_rnn=nn.GRUCell(12, 8),
        decoder__rnn_input=nn.Linear(16, 6),
        decoder__res_rnn1=nn.LSTMCell(6, 6),
        decoder__res_rnn2=nn.LSTMCell(6, 6),
        decoder__mel_proj=linear(6, 80 * most_r),
        **cbhg("postnet", 80),
        post_proj=linear(8, 80),
    )


def wavernn(factors=(5, 5, 8)):
    filters = {
        f"upsample__up_layers__{2 * i + 1}": nn.Conv2d(1, 1, (1, 2 * s + 1), bias=False)
        for i, s in enumerate(factors)
    }
    return {"step": torch.tensor([9])} | weights_of(
        upsample__resnet__conv_in=nn.Conv1d(80, 4, 5, bias=False),
        upsample__resnet__batch_norm=nn.BatchNorm1d(4),
        upsample__resnet__conv_out=nn.Conv1d(4, 8, 1),
        **filters,
        I=nn.Linear(83, 6),
        rnn1=nn.GRU(6, 6),
        rnn2=nn.GRU(8, 6),
        fc1=nn.Linear(8, 6),
        fc2=nn.Linear(8, 6),
        fc3=nn.Linear(6, 512),
    )


def adam(weights):
    """Keyed by memory addresses, as old PyTorch did. Each moment tells its parameter's place."""
    keys = [key for key in weights if "running" not in key]
    state = {
        10**14 - at: {"step": 40, "exp_avg": 0 * weights[k] + at, "exp_avg_sq": 0 * weights[k] + 1}
        for at, k in enumerate(keys)
        if k != "step"
    }
    return {"state": state, "param_groups": [{"params": [10**14 - at for at in range(len(keys))]}]}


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

"""The examples, and unmodified transformers models."""

import re
import runpy

import pytest
import torch
from support import ROOT, unhealed_gradient, update_error

from halfstep.engine.autotune import precision_trial


def run_example(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    out = capsys.readouterr().out
    return [float(loss) for loss in re.findall(r"loss (\S+)", out)], out


def test_the_loop_before_and_after_learn_the_same(monkeypatch, capsys):
    monkeypatch.setattr(precision_trial, "candidates", lambda _: ["fp32"])
    before, after = (
        run_example(f"loop_{n}.py", monkeypatch, capsys)[0] for n in ("before", "after")
    )
    assert after == pytest.approx(before, abs=0.002) and after[-1] < 0.1


@pytest.mark.slow
def test_the_transformers_example(monkeypatch, capsys):
    losses, out = run_example("transformers_model.py", monkeypatch, capsys)
    assert losses[-1] < 0.8 * losses[0] and "pinned: wav2vec2.encoder.layers.1.feed_forward" in out


def wav2vec2():
    example = runpy.run_path(str(ROOT / "examples/transformers_model.py"))
    return example["make_model"](), example["loss_fn"], example["make_batch"]()


def whisper():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **dict.fromkeys(
            ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0
        ),
        vocab_size=50,
        d_model=32,
        max_source_positions=50,
        attn_implementation="eager",
    )
    model = WhisperForConditionalGeneration(config).train()
    for layer in (model.model.encoder.layers[0], model.model.decoder.layers[1]):
        layer.self_attn.v_proj.weight.data *= 1e6
        layer.self_attn.out_proj.weight.data *= 1e-6
    batch = {"input_features": torch.randn(2, 80, 100), "labels": torch.randint(1, 50, (2, 6))}
    return model, lambda m, b: m(**b).loss, batch


@pytest.mark.slow
@pytest.mark.parametrize("make", [wav2vec2, whisper])
def test_a_transformers_model_is_healed_with_a_few_pins(make):
    model, loss_fn, batch = make()
    assert unhealed_gradient(model, loss_fn, batch, "fp16").isnan().any()
    stepper, report, error = update_error(model, loss_fn, batch, "fp16")
    assert report.applied and error < 0.05 and 1 <= len(stepper.pinned) <= 6
    held = sum(p.numel() for name in stepper.pinned for p in model.get_submodule(name).parameters())
    assert "" not in stepper.pinned and held < sum(p.numel() for p in model.parameters()) / 4

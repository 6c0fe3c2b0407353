"""The examples, and unmodified transformers models."""

import re
import runpy

import pytest
import torch
from support import ROOT, plain_autocast_gradient, update_error

from halfstep.engine.autotune import precision_trial


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs a script of ``examples``, and gives what it printed."""

    def run(name):
        monkeypatch.syspath_prepend(ROOT / "examples")
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_loops_before_and_after_adopting_halfstep_learn_the_same(run_example, monkeypatch):
    monkeypatch.setattr(precision_trial, "candidates", lambda device: ["fp32"])
    before = losses_in(run_example("loop_before.py"))
    after = losses_in(run_example("loop_after.py"))
    assert after == pytest.approx(before, abs=0.002)
    assert after[-1] < 0.1


@pytest.mark.slow
def test_the_transformers_example_learns_with_a_pin(run_example):
    output = run_example("transformers_model.py")
    losses = losses_in(output)
    assert losses[-1] < 0.8 * losses[0]
    assert "pinned: wav2vec2.encoder.layers.1.feed_forward" in output


def overflowing_wav2vec2():
    example = runpy.run_path(str(ROOT / "examples/transformers_model.py"))
    return example["make_model"](), example["loss_fn"], example["make_batch"]()


def overflowing_whisper():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    config = WhisperConfig(
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        pad_token_id=0,
        bos_token_id=0,
        eos_token_id=0,
        decoder_start_token_id=0,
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
    return model, lambda model, batch: model(**batch).loss, batch


def parameter_count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("make", [overflowing_wav2vec2, overflowing_whisper])
def test_a_transformers_model_trains_in_fp16_with_a_few_pins(make):
    model, loss_fn, batch = make()
    assert plain_autocast_gradient(model, loss_fn, batch, "fp16").isnan().any()
    stepper, report, error = update_error(model, loss_fn, batch, "fp16")
    assert report.applied
    assert error < 0.05
    assert 1 <= len(stepper.pinned) <= 6
    assert "" not in stepper.pinned
    in_fp32 = sum(parameter_count(model.get_submodule(name)) for name in stepper.pinned)
    assert in_fp32 < parameter_count(model) / 4

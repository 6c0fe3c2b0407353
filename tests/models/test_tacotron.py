"""The Tacotrons: the fast decoder against the step-by-step one, padding, speaking and losses."""

import gc

import pytest
import torch
from models.tiny_models import (
    SYNTHESIZER_CONFIGS,
    SynthesizerInputs,
    fast_and_reference,
    synthesizer,
)
from operators import calls_per_frame

from halfstep.models.tacotron import losses
from halfstep.ops.recurrent import cells
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.runtime.system.memory import MemoryCounter

MASKED_CONFIGS = ["tacotron2", "tacotron", "cloning"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", SYNTHESIZER_CONFIGS)
def test_the_fast_decoder_gives_the_references_outputs_and_gradients(name, dtype, monkeypatch):
    monkeypatch.setattr(cells, "_CPU_BLOCK_ELEMENTS", 400)  # so that there are several blocks
    model, inputs = synthesizer(name, dtype)

    def compute():
        return [output for output in vars(model(*inputs)).values() if output is not None]

    fast, reference = fast_and_reference(model, compute)
    if dtype == torch.float64:
        torch.testing.assert_close(fast, reference, atol=1e-9, rtol=1e-9)
    assert relative_error(fast.outputs, reference.outputs) < 1e-5
    assert relative_error(fast.gradients, reference.gradients) < 1e-4


def one_utterance(inputs, row, keeps_padding=False):
    rows = slice(row, row + 1)
    symbols = None if keeps_padding else inputs.text_lengths[row]
    frames = None if keeps_padding else inputs.lengths[row]
    return SynthesizerInputs(
        text=inputs.text[rows, :symbols],
        text_lengths=inputs.text_lengths[rows],
        mels=inputs.mels[rows, :frames],
        lengths=inputs.lengths[rows],
        speakers=None if inputs.speakers is None else inputs.speakers[rows],
    )


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MASKED_CONFIGS)
def test_padding_does_not_change_the_outputs(name, training):
    model, inputs = synthesizer(name, torch.float64, lengths=(10, 30), symbols=(4, 12))
    # Batch statistics are of all real frames, so in training the utterance must be alone.
    padded_inputs = one_utterance(inputs, 0, keeps_padding=True) if training else inputs
    with without_dropout(model.train(training)):
        alone = model(*one_utterance(inputs, 0))
        padded = model(*padded_inputs)
    torch.testing.assert_close(padded.mels[:1, :10], alone.mels)
    torch.testing.assert_close(padded.attention[:1, :4, :4], alone.attention)
    assert not padded.attention[0, :, 4:].any()


@pytest.mark.parametrize("name", MASKED_CONFIGS)
def test_a_padded_batchs_loss_is_the_sum_of_its_utterances(name):
    model, inputs = synthesizer(name, torch.float64, lengths=(10, 30), symbols=(4, 12))

    def loss(batch):
        with without_dropout(model.eval()):
            return losses.reconstruction_loss(model, model(*batch), batch.mels, batch.lengths)

    total, frames = loss(inputs)
    first, _ = loss(one_utterance(inputs, 0))
    second, _ = loss(one_utterance(inputs, 1))
    torch.testing.assert_close(total, first + second)
    assert frames == 40


@pytest.mark.parametrize("name", SYNTHESIZER_CONFIGS)
def test_speaking_is_teacher_forcing_on_its_own_output(name):
    model, inputs = synthesizer(name, torch.float64, lengths=(9,), symbols=(9,))
    model.stop_threshold = -99
    if model.stop:
        model.stop.bias.data[:] = -99
    speaker = None if inputs.speakers is None else inputs.speakers[0]
    with without_dropout(model.eval()):
        spoken, has_stopped = model.speak(inputs.text[0], speaker, most_frames=12)
        forced = model(*inputs._replace(mels=spoken.decoder_mels, lengths=[12]))
    assert not has_stopped
    torch.testing.assert_close(forced.decoder_mels[:, :12], spoken.decoder_mels)


def test_the_fast_decoder_makes_under_128_operator_calls_a_step():
    def loss(frames):
        model, inputs = synthesizer("nvidia", lengths=(frames,) * 3)
        return model(*inputs).mels.sum()

    assert 50 < calls_per_frame(loss) < 128


@pytest.mark.parametrize("name", ["tacotron2", "tacotron"])
def test_a_pass_frees_its_tensors_without_the_garbage_collector(name):
    model, inputs = synthesizer(name)
    gc.disable()
    try:
        for _ in range(2):  # the first pass makes PyTorch import things, which keep frames alive
            with MemoryCounter(0, None) as counter:
                model(*inputs).mels.sum().backward()
                model.zero_grad()
    finally:
        gc.enable()
    assert counter.live < 0.01 * counter.peak


def diagonal_attention():
    return torch.eye(16).repeat_interleave(3, 0)


def flat_attention():
    return torch.rand(48, 16).div(20).softmax(1)


def test_the_alignment_score_tells_a_diagonal_from_flat_and_stuck_attention():
    stuck = torch.eye(16)[[0] * 48]
    assert losses.alignment_score(diagonal_attention()) == 1
    assert losses.alignment_score(flat_attention()) < 0.01
    assert losses.alignment_score(stuck) < 0.01


def test_guided_attention_penalises_flat_attention_far_more_than_a_diagonal():
    diagonal = losses.guided_attention_loss(diagonal_attention()[None], steps=[48], symbols=[16])
    flat = losses.guided_attention_loss(flat_attention()[None], steps=[48], symbols=[16])
    assert diagonal < 0.02 * flat

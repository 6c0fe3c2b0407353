"""The check of the loss before training, on models that are broken on purpose."""

import pytest
import soundfile
import torch
import torch.nn.functional as F
import transformers
from ctc_checkpoints import save_parakeet
from jobs import make_corpus

from halfstep.recipes import building
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.runtime.errors import UsageError


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("few"), 6)


@pytest.fixture(scope="module")
def parakeet(tmp_path_factory):
    return save_parakeet(tmp_path_factory.mktemp("parakeet"))


def first_loss(data, model):
    options = PretrainedOptions(data=(data,), valid=(data,), start_from=model, no_augment=True)
    recipe = building.build("pretrained", options)
    [batch] = recipe.data.load([torch.arange(6).numpy()], seed=0, epoch=0)
    loss = recipe.loss(recipe.model.eval(), batch)
    return loss.total.item(), int(loss.count)


def patch_forward(monkeypatch, model_class, change):
    """Have ``change(model, output, arguments)`` alter what a model returns."""
    original = model_class.forward

    def forward(model, **arguments):
        output = original(model, **arguments)
        change(model, output, arguments)
        return output

    monkeypatch.setattr(model_class, "forward", forward)


def ctc_loss(mistake):
    def change(model, output, arguments):
        labels = arguments.get("labels")
        if labels is None:
            return
        if mistake == "raises":
            raise ImportError("it needs torchaudio")
        blank = model.config.pad_token_id
        frames = model._get_subsampling_output_length(arguments["attention_mask"].sum(1))
        counts = (labels != blank).sum(1)
        if mistake == "padded frames":
            frames[:] = frames.max()
        if mistake == "first label":
            labels, counts = labels[:, 1:], counts - 1
        log_probs = output.logits.log_softmax(-1).transpose(0, 1)
        output.loss = F.ctc_loss(log_probs, labels, frames, counts, blank, reduction="sum")

    return change


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "wanted"),
    [
        (None, "The model's own agrees."),
        ("padded frames", "is wrong: it counts the padding."),
        ("first label", "is wrong: it is not the labels' log-likelihood"),
        ("raises", "cannot be computed here (it needs torchaudio)"),
    ],
)
def test_a_ctc_models_own_loss_is_judged_and_never_trained_on(
    data, parakeet, monkeypatch, capsys, mistake, wanted
):
    right = first_loss(data, parakeet)
    assert "own is a mean over clips" in capsys.readouterr().err

    patch_forward(monkeypatch, transformers.ParakeetForCTC, ctc_loss(mistake))

    assert first_loss(data, parakeet) == right
    assert wanted in capsys.readouterr().err


def test_the_loss_is_transformers_sum_over_each_clip_alone(data, parakeet):
    processor = transformers.AutoProcessor.from_pretrained(parakeet)
    model = transformers.AutoModelForCTC.from_pretrained(parakeet, ctc_loss_reduction="sum")
    total = count = 0
    for name, text in (line.split(",") for line in data.read_text().splitlines()[1:]):
        samples, _ = soundfile.read(data.with_name(name), dtype="float32")
        inputs = processor(samples, text, sampling_rate=16000)
        del inputs["decoder_input_ids"]
        total += model(**inputs).loss.item()
        count += inputs["labels"].numel()

    assert first_loss(data, parakeet) == (pytest.approx(total, rel=1e-4), count)


def test_a_model_that_ignores_its_mask_is_trained_without_padding(
    data, parakeet, monkeypatch, capsys
):
    def hear_padding(_model, output, arguments):
        padding = (~arguments["attention_mask"]).sum(1) - 1
        output.logits[..., 0] += padding[:, None]

    right = first_loss(data, parakeet)
    patch_forward(monkeypatch, transformers.ParakeetForCTC, hear_padding)

    assert first_loss(data, parakeet) == pytest.approx(right, rel=1e-5)
    assert "Padding changes this model's output" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "wanted"),
    [
        (lambda logits: logits.repeat_interleave(2, dim=1), "does not work as other CTC models"),
        (lambda logits: logits * torch.nan, "gives NaN"),
    ],
)
def test_a_model_whose_loss_cannot_be_put_right_is_refused(
    data, parakeet, monkeypatch, damage, wanted
):
    def change(_model, output, _arguments):
        output.logits = damage(output.logits)

    patch_forward(monkeypatch, transformers.ParakeetForCTC, change)
    with pytest.raises(UsageError, match=wanted):
        first_loss(data, parakeet)

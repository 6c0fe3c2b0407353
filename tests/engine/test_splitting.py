"""Parts of padded batches: trimmed to their own lengths, or collated again, and never blamed."""

import copy
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from padded_models import (
    BANDS,
    FRAMES,
    Recogniser,
    Synthesizer,
    collate_for_ctc,
    ctc_loss,
    inside,
    limited,
    padded,
    summed_ctc_loss,
    utterances,
)
from support import event_kinds, flat_parameters, mean_loss, mlp, poisoned, regression, sgd
from torch import nn
from torch.utils.data import DataLoader

from halfstep import Examples, Loss
from halfstep.engine.splitting.parts import Parts
from halfstep.runtime import trees


def rows_of(batch):
    return len(next(trees.tensors(batch)))


def assert_same_update(model, loss_fn, batch, *, max_rows=8, reference_batch=None, **options):
    """Check a step under a limit against a plain one, and return its report."""
    reference = copy.deepcopy(model)
    expected = sgd(reference, loss_fn).step(batch if reference_batch is None else reference_batch)
    report = sgd(model, limited(loss_fn, max_rows, rows_of), **options).step(batch)
    assert report.applied, report.events
    assert report.loss == pytest.approx(expected.loss, rel=1e-5)
    torch.testing.assert_close(flat_parameters(model), flat_parameters(reference))
    return report


def assert_equal_batches(batch, expected):
    pairs = zip(trees.tensors(batch), trees.tensors(expected), strict=True)
    assert all(torch.equal(x, y) for x, y in pairs)


def without(examples, index):
    return examples[:index] + examples[index + 1 :]


def synthesis_loss(model, batch):
    return Loss(model(batch).sum(), batch[0][4].sum())


@dataclass
class Relative:
    wavs: torch.Tensor
    wav_lens: torch.Tensor


def with_relative_lengths(examples):
    x, lengths = padded(examples, "mel")
    return Relative(x, lengths / lengths.max())


def with_masks_and_labels(examples):
    x, lengths = padded(examples, "mel")
    labels, _ = padded(examples, "text", value=-100)
    return {
        "input_features": x,
        "attention_mask": inside(lengths).long(),
        "labels": labels,
        "decoder_input_ids": F.pad(labels.clamp(min=0), (1, -1), value=11),
    }


def with_a_padding_mask(examples):
    x, lengths = padded(examples, "mel")
    return x, ~inside(lengths)[:, None]


def with_time_first(examples):
    x, lengths = padded(examples, "mel")
    return lengths, x.transpose(0, 1)


def with_an_end_marker(examples):
    text, lengths = padded(examples, "text")
    text = F.pad(text, (0, 1)).scatter(1, lengths[:, None], 12)
    return {"text": text, "lengths": lengths.tolist(), "ntokens": torch.tensor(int(lengths.sum()))}


@pytest.mark.parametrize(
    "collate",
    [
        collate_for_ctc,
        Synthesizer(frames_per_step=1).collate,
        with_relative_lengths,
        with_masks_and_labels,
        with_a_padding_mask,
        with_time_first,
        with_an_end_marker,
    ],
)
def test_a_part_is_what_collating_its_examples_would_give(collate):
    examples = sorted(utterances(), key=lambda example: -len(example["text"]))
    parts = Parts(collate(examples))
    for rows in ([3, 4, 6], [7], [0, 5]):
        assert_equal_batches(parts.take(rows), collate([examples[row] for row in rows]))


def test_axes_that_are_not_padded_to_the_longest_keep_their_size():
    x, lengths = padded(utterances(), "mel")
    fixed = {"x": F.pad(x, (0, 0, 0, 3000 - x.shape[1])), "lengths": lengths}
    assert Parts(fixed).take([4])["x"].shape[1] == 3000
    by_chance = {"x": torch.randn(4, 8), "speaker": torch.tensor([8, 2, 5, 1]), "epoch": 8}
    part = Parts(by_chance).take([1, 3])
    assert part["x"].shape == (2, 8)
    assert part["epoch"] == 8
    # The same shares are about the second tensor too, whose padding does not show.
    shared = (x, torch.randn(8, 360), lengths / lengths.max())
    assert_equal_batches(Parts(shared).take([4]), trees.take_rows(shared, [4]))


def test_an_axis_as_long_as_the_longest_clip_by_chance_is_kept():
    def loss_fn(model, batch):
        total, count = summed_ctc_loss(model, batch)
        return Loss(total + (model.output.bias.sum() * batch["voice"]).square().sum(), count)

    batch = collate_for_ctc(utterances()) | {"voice": torch.randn(8, max(FRAMES))}
    assert_same_update(Recogniser(), loss_fn, batch, max_rows=3)


@pytest.mark.parametrize("has_constant_padding", [True, False])
def test_a_model_that_asserts_on_its_lengths_survives_both_faults(has_constant_padding):
    def collate(examples):
        batch = collate_for_ctc(examples)
        if not has_constant_padding:
            batch["x"] += ~inside(batch["lengths"])[..., None] * torch.randn_like(batch["x"])
        return batch

    assert_same_update(Recogniser(), summed_ctc_loss, collate(utterances()), max_rows=3)
    for max_rows in (8, 3):
        report = assert_same_update(
            Recogniser(),
            summed_ctc_loss,
            collate(utterances(bad=1)),
            max_rows=max_rows,
            reference_batch=collate(without(utterances(), 1)),
        )
        assert report.events[-1].details["examples"] == ["utt1"]


@pytest.mark.parametrize("frames_per_step", [1, 3, 5])
def test_frames_stay_a_multiple_of_the_decoders_step(frames_per_step):
    model = Synthesizer(frames_per_step)
    assert_same_update(model, synthesis_loss, model.collate(utterances()), max_rows=2)
    report = assert_same_update(
        model,
        synthesis_loss,
        model.collate(utterances(bad=1)),
        reference_batch=model.collate(without(utterances(), 1)),
    )
    assert report.events[0].details["examples"] == ["row 0 of micro-batch 0"]


def test_a_model_of_a_fixed_width_gets_it_although_one_clip_fills_it():
    def loss_fn(model, batch):
        return Loss(model(batch["x"].flatten(1) / 23).square().sum(), len(batch["x"]))

    model = nn.Linear(max(FRAMES) * BANDS, 1)
    assert_same_update(model, loss_fn, collate_for_ctc(utterances()), max_rows=2)


def test_an_error_that_only_parts_raise_blames_no_example():
    def loss_fn(model, batch):
        assert len(batch["x"]) == 8, "needs eight rows"
        return Loss(model(batch["x"]).sum() + batch["y"].log().sum(), 8)

    batch = regression() | {"y": torch.tensor([1.0] * 7 + [-1.0])}
    [event] = sgd(mlp(), loss_fn).step(batch).events
    assert event.details["examples"] == []
    assert '"needs eight rows". Give split=' in event.message

    report = sgd(mlp(), loss_fn).step(poisoned(batch | {"y": torch.ones(8)}, 5))
    assert event_kinds(report) == ["data", "split"]
    assert report.events[0].details["examples"] == ["utt5"]

    report = sgd(mlp(), limited(loss_fn, 4, rows_of)).step(batch)
    assert not report.applied
    assert "data" not in event_kinds(report)
    assert '"needs eight rows". Give split=' in report.events[-1].message


def test_an_error_that_the_whole_batch_raises_too_is_raised():
    def loss_fn(model, batch):
        if "utt6" in batch["ids"] and is_broken:
            raise KeyError("utt6")
        return summed_ctc_loss(model, batch)

    is_broken = False
    limit = {"rows": 4}
    stepper = sgd(Recogniser(), lambda *args: limited(loss_fn, limit["rows"], rows_of)(*args))
    assert stepper.step(collate_for_ctc(utterances())).applied
    is_broken = True
    limit["rows"] = 8
    with pytest.raises(KeyError):
        stepper.step(collate_for_ctc(utterances()))


def per_frame_loss(model, batch):
    return ctc_loss(model, batch) / batch["lengths"].sum()


def counting_padding_loss(model, batch):
    return model.output(batch["x"] / 23).square().mean()


@pytest.mark.parametrize(
    ("loss_fn", "found"),
    [
        (ctc_loss, "a sum"),
        (lambda model, batch: ctc_loss(model, batch, "mean"), "a mean over examples"),
        (per_frame_loss, "a mean over tokens or frames"),
        (counting_padding_loss, "a mean over examples"),
    ],
)
def test_a_bare_loss_is_split_with_the_weights_that_fit_it(loss_fn, found):
    report = assert_same_update(Recogniser(), loss_fn, collate_for_ctc(utterances()), max_rows=3)
    assert any(f"found to be {found}," in event.message for event in report.events)
    report = assert_same_update(
        Recogniser(),
        loss_fn,
        collate_for_ctc(utterances(bad=4)),
        max_rows=3,
        reference_batch=collate_for_ctc(without(utterances(), 4)),
    )
    assert report.events[-1].details["examples"] == ["utt4"]


def test_a_mean_over_padded_frames_is_weighted_by_them():
    model = Synthesizer(frames_per_step=1)
    batch = model.collate(utterances())
    assert_same_update(model, lambda model, batch: model(batch).mean(), batch, max_rows=3)


def test_a_mean_over_rows_of_one_size_names_its_bad_row_and_is_skipped():
    report = sgd(mlp(), mean_loss).step(poisoned(regression(), 5))
    assert not report.applied
    assert report.events[0].details["examples"] == ["utt5"]
    assert "return Loss(total, count)" in report.events[0].message


class Augmented:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        example = utterances()[index]
        return example | {"mel": example["mel"] * random.random()}


@pytest.mark.parametrize("has_a_loader", [False, True])
def test_examples_are_collated_again_with_the_same_augmentation(has_a_loader):
    def collate(examples):  # nothing in it shows which frames are whose
        examples = sorted(examples, key=lambda example: len(example["text"]))
        frames = torch.cat([example["mel"] for example in examples])
        return {"frames": frames, "ids": [x["id"] for x in examples]}

    def loss_fn(model, batch):
        return Loss(model(batch["frames"]).square().sum(), len(batch["frames"]))

    def train(model, max_rows):
        stepper = sgd(model, limited(loss_fn, max_rows, lambda batch: len(batch["ids"])), seed=0)
        if has_a_loader:
            batches = stepper.over(DataLoader(Augmented(), 8, collate_fn=collate), steps=2)
        else:
            examples = Examples(Augmented(), [1.0] * 8, collate)
            steps = stepper.batches(examples, batch_seconds=8, max_duration=8, steps=2)
            batches = (batch for [batch] in steps)
        for batch in batches:
            assert stepper.step(batch).applied
        return flat_parameters(model)

    model = nn.Linear(BANDS, 1)
    torch.testing.assert_close(train(copy.deepcopy(model), 3), train(model, 8))


@pytest.mark.parametrize("is_random", [False, True])
def test_a_collate_function_that_sorts_or_augments_keeps_its_rows(is_random):
    model = Synthesizer(frames_per_step=3)

    def collate(examples):
        gain = random.random() if is_random else 1
        return model.collate([example | {"mel": example["mel"] * gain} for example in examples])

    stepper = sgd(model, synthesis_loss)
    examples = Examples(utterances(bad=3), [1.0] * 8, collate)
    for [batch] in stepper.batches(examples, batch_seconds=8, max_duration=8, steps=1):
        reference = copy.deepcopy(model)
        report = stepper.step(batch)
        sgd(reference, synthesis_loss).step(batch)
    assert report.events[0].details["examples"] == ["row 1 of micro-batch 0"]
    torch.testing.assert_close(flat_parameters(model), flat_parameters(reference))

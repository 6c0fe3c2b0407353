"""The real batches and models of torchaudio, SpeechBrain, Lhotse and transformers, in parts."""

import copy

import pytest
import soundfile
import torch
import torch.nn.functional as F
from padded_models import BANDS, Recogniser, Synthesizer, limited, utterances
from support import flat_parameters, sgd
from torch import nn

import halfstep
from halfstep import Loss
from halfstep.engine.splitting.parts import Parts
from halfstep.runtime import trees
from halfstep.runtime.cuda import transfer

pytestmark = pytest.mark.slow

META = torch.device("meta")


def assert_split_changes_nothing(model, loss_fn, batch, rows_of):
    reference = copy.deepcopy(model)
    assert sgd(model, limited(loss_fn, 3, rows_of)).step(batch).applied
    sgd(reference, loss_fn).step(batch)
    torch.testing.assert_close(flat_parameters(model), flat_parameters(reference))


@pytest.mark.parametrize("returns_a_mean", [False, True])
def test_torchaudios_tacotron_survives_both_faults(returns_a_mean):
    models = pytest.importorskip("torchaudio.models")
    names = "symbol_embedding encoder_embedding decoder_rnn attention_rnn attention_hidden prenet"
    widths = {f"{name}_dim": 8 for name in (*names.split(), "postnet_embedding")}
    model = models.Tacotron2(n_mels=BANDS, n_symbol=10, **widths)

    def loss_fn(model, batch):
        (text, text_lengths, mels, _, mel_lengths), (_, gates) = batch
        before, after, stops, _ = model(text, text_lengths, mels, mel_lengths)
        loss = F.mse_loss(before, mels) + F.mse_loss(after, mels)
        loss = loss + F.binary_cross_entropy_with_logits(stops, gates)
        return loss if returns_a_mean else Loss(loss * len(text), len(text))

    stepper = sgd(model, limited(loss_fn, 4, lambda batch: len(batch[0][0])))
    report = stepper.step(Synthesizer(frames_per_step=1).collate(utterances(bad=3)))
    assert report.applied, report.events
    assert report.events[-1].details["examples"] == ["row 1 of micro-batch 0"]
    assert all(buffer.isfinite().all() for buffer in model.buffers())


def test_speechbrains_padded_batch_is_split_moved_and_replayed(tmp_path):
    padded_batch = pytest.importorskip("speechbrain.dataio.batch").PaddedBatch
    losses = pytest.importorskip("speechbrain.nnet.losses")

    def loss_fn(model, batch):
        mels, shares = batch.mel
        assert shares.max() == 1
        assert len(batch) == len(batch["id"]) == len(mels)
        log_probs = model(mels).log_softmax(-1)
        return losses.ctc_loss(log_probs, batch.text.data, shares, batch.text.lengths, 0)

    examples = utterances()
    batch = padded_batch(examples)
    part = Parts(batch).take([2, 4, 6])
    expected = padded_batch(examples[2:7:2])
    assert part.id == expected.id
    torch.testing.assert_close(list(trees.tensors(part)), list(trees.tensors(expected)))
    assert transfer.send_batch(batch, META).mel.data.is_meta
    assert batch.mel.data.is_cpu

    model = nn.Linear(BANDS, 10)
    assert_split_changes_nothing(model, loss_fn, batch, len)
    report = sgd(model, loss_fn, run_dir=tmp_path).step(padded_batch(utterances(bad=5)))
    assert report.applied
    assert report.events[0].details["examples"] == ["utt5"]
    assert "because of utt5;" in halfstep.replay(*tmp_path.glob("failures/*"), model, loss_fn)


@pytest.mark.parametrize("is_augmented", [False, True])
def test_lhotses_batches_are_split_by_cut_and_moved(tmp_path, is_augmented):
    lhotse = pytest.importorskip("lhotse")
    dataset = pytest.importorskip("lhotse.dataset")
    cuts = []
    for number in range(6):
        path = tmp_path / f"cut{number}.wav"
        soundfile.write(path, torch.randn(4800 + 1600 * number).numpy() / 10, 16000)
        cut = lhotse.Recording.from_file(path).to_cut()
        count = 1 + number % 2
        duration = cut.duration / count
        cut.supervisions = [
            lhotse.SupervisionSegment(f"{number}-{k}", cut.id, k * duration, duration, text="ab")
            for k in range(count)
        ]
        cuts.append(cut)
    masking = dataset.SpecAugment(None, features_mask_size=3, frames_mask_size=20, p=1.0)
    batch = dataset.K2SpeechRecognitionDataset(
        return_cuts=True,
        input_strategy=dataset.OnTheFlyFeatures(
            lhotse.Fbank(lhotse.FbankConfig(num_filters=BANDS))
        ),
        input_transforms=[masking] if is_augmented else [],
    )[lhotse.CutSet.from_cuts(cuts)]

    def loss_fn(model, batch):
        x = batch["inputs"]
        supervisions = batch["supervisions"]
        rows = supervisions["sequence_idx"]
        assert len(rows) == len(supervisions["text"]) == len(supervisions["cut"])
        starts = supervisions["start_frame"]
        ends = starts + supervisions["num_frames"]
        assert x.size(1) == ends.max()
        segments = zip(rows, starts, ends, strict=True)
        total = sum(model.output(x[row, start:end]).square().sum() for row, start, end in segments)
        return Loss(total, supervisions["num_frames"].sum())

    assert_split_changes_nothing(Recogniser(), loss_fn, batch, lambda batch: len(batch["inputs"]))
    moved = transfer.send_batch(batch, META)
    assert moved["inputs"].is_meta
    assert moved["supervisions"]["cut"][0] is batch["supervisions"]["cut"][0]

    batch["inputs"][0, 3] = torch.nan
    report = sgd(Recogniser(), loss_fn, run_dir=tmp_path / "run").step(batch)
    assert report.applied
    assert report.events[0].details["examples"] == ["cut5"]


def test_transformers_batches_are_trimmed_but_for_whispers_frames():
    transformers = pytest.importorskip("transformers")
    clips = [torch.randn(samples).numpy() for samples in (4000, 1600, 2400)]
    options = {"sampling_rate": 16000, "return_tensors": "pt", "return_attention_mask": True}
    labels = torch.tensor([[1, 2, 3], [4, -100, -100], [5, 6, -100]])

    batch = transformers.Wav2Vec2FeatureExtractor()(clips, padding=True, **options)
    batch["labels"] = labels
    part = Parts(batch).take([1, 2])
    assert isinstance(part, transformers.BatchFeature)
    assert [x.shape[1] for x in part.values()] == [2400, 2400, 2]
    assert batch["labels"] is labels

    batch = transformers.WhisperFeatureExtractor()(clips, **options)
    batch["labels"] = labels
    assert [x.shape[-1] for x in Parts(batch).take([1]).values()] == [3000, 3000, 1]

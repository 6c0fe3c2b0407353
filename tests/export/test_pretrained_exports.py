"""Exports of the recipe ``pretrained``'s CTC models, and the formats that each kind is refused."""

import ctc_checkpoints
import family_checkpoints
import numpy as np
import onnxruntime
import pytest
import soundfile
from expect import refusal, succeed
from exports import QUICK, run_printed, transcripts
from jobs import make_corpus

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

CTC_MODELS = {
    "parakeet": (ctc_checkpoints.save_parakeet, ["--lora"]),
    "w2v-bert": (ctc_checkpoints.save_w2v_bert, []),
    "mms": (ctc_checkpoints.save_mms, ["--language=tur"]),
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """A few clips, with a letter that no checkpoint has."""
    clip_list = make_corpus(tmp_path_factory.mktemp("corpus"), 4)
    clip_list.write_text(clip_list.read_text().replace("mi", "mж"), encoding="utf-8")
    return clip_list


def train(cli, tmp_path, corpus, family):
    save, flags = CTC_MODELS[family]
    run = tmp_path / "run"
    data = [corpus, "--valid", corpus, "--from", save(tmp_path / "start")]
    succeed(cli, "train", "pretrained", *data, "--out", run, "--steps=2", *QUICK, *flags)
    return run


@pytest.mark.slow
@pytest.mark.parametrize("family", CTC_MODELS)
def test_a_ctc_model_with_a_grown_head_transcribes_alike_in_its_exports(
    cli, tmp_path, corpus, family
):
    run = train(cli, tmp_path, corpus, family)
    clip = corpus.parent / "clip0.wav"
    [expected] = transcripts(cli, run / "checkpoints" / "step-00000002", clip)
    source = run / "checkpoints" / "step-00000002"
    assert expected

    succeed(cli, "export", source, "--out", tmp_path / "hf", "--format=transformers")
    assert transcripts(cli, tmp_path / "hf", clip) == [expected]

    out, messages = succeed(cli, "export", source, "--out", tmp_path / "onnx", "--format=onnx")
    assert "ONNX Runtime gives halfstep's outputs" in messages
    assert run_printed(out, "ONNX Runtime", clip) == expected

    samples, _ = soundfile.read(clip, dtype="float32")
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    for length in (1, 65 * 16000):
        log_probs, _ = session.run(None, {"samples": np.resize(samples, (1, length))})
        assert np.isfinite(log_probs).all()

    if family == "parakeet":
        _, messages = succeed(cli, "export", source, "--out", tmp_path / "adapter", "--adapter")
        assert "fails" not in messages
        assert not (tmp_path / "adapter" / "adapter_base").exists()
        assert transcripts(cli, tmp_path / "adapter", clip) == [expected]


def test_a_format_that_a_kind_lacks_is_refused_with_those_that_it_has(cli, tmp_path):
    transducer = family_checkpoints.save_transducer(tmp_path / "transducer")
    ctc = ctc_checkpoints.save_parakeet(tmp_path / "ctc")
    out = ["--out", tmp_path / "out"]
    assert "Give --format transformers." in refusal(
        cli, "export", transducer, *out, "--format=onnx"
    )
    assert "--format transformers or onnx." in refusal(cli, "export", ctc, *out, "--format=ggml")
    assert not (tmp_path / "out").exists()

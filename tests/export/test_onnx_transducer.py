"""``export --format onnx`` of a transducer, in ONNX Runtime and sherpa-onnx."""

import sherpa_onnx
import soundfile
from expect import succeed
from exports import run_printed, transcripts
from support import ROOT

MODEL = ROOT / "tests/formats/2-rnnt/model"


def test_both_programs_write_what_the_model_does(cli, tones, tmp_path):
    flags = ["--format=onnx", "--compare-on", tones]
    lines, said = succeed(cli, "export", MODEL, "--out", tmp_path, *flags)
    assert "ONNX Runtime gives halfstep's outputs on 3 clip(s)" in said
    assert "sherpa-onnx gives halfstep's transcripts on 3 clip(s)" in said

    clips = [tones.parent / f"clip{number}.wav" for number in range(3, 9)]
    expected = transcripts(cli, MODEL, *clips)
    assert len(set(" ".join(expected).split())) >= 3
    for program in ("ONNX Runtime", "sherpa-onnx"):
        assert run_printed(lines, program, clips[0]) == expected[0]

    files = {name: str(tmp_path / f"{name}.onnx") for name in ("encoder", "decoder", "joiner")}
    for method in ("greedy_search", "modified_beam_search"):
        recogniser = sherpa_onnx.OfflineRecognizer.from_transducer(
            **files, tokens=str(tmp_path / "tokens.txt"), feature_dim=40, decoding_method=method
        )
        streams = [recogniser.create_stream() for _ in clips]
        for stream, clip in zip(streams, clips, strict=True):
            samples, rate = soundfile.read(clip, dtype="float32")
            stream.accept_waveform(rate, samples)
        recogniser.decode_streams(streams)  # as one padded batch
        assert [stream.result.text.strip() for stream in streams] == expected

"""``--format ggml``: one file for whisper.cpp.

The file is little-endian: the sizes, the mel filters, the tokens' bytes, and then named tensors.
"""

import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import writing
from halfstep.recipes.capabilities import Floats
from halfstep.recipes.exporting import whisper_settings
from halfstep.recipes.exporting.format import AUDIO, Consumer, Format, Usage
from halfstep.recipes.whisper.recogniser import WhisperRecogniser
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import shell

FILE = "ggml-model.bin"

_PROGRAM = "whisper.cpp"
_COMMAND = "whisper-cli"
_MAGIC = 0x67676D6C
_FP32 = 0
_FP16 = 1
_PATIENCE_SECONDS = 1800

_RENAMINGS = {
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "layers": "blocks",
    "final_layer_norm": "mlp_ln",
    "attn_layer_norm": "attn_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}
"""Turn transformers' names into OpenAI's, when applied in this order."""


class GgmlFormat(Format):
    """Whisper with its matrices in fp16, which ``whisper-quantize`` takes further."""

    capability = WhisperRecogniser
    library = _PROGRAM
    loaded: WhisperRecogniser

    def __init__(self, loaded: WhisperRecogniser, source: Path) -> None:
        super().__init__(loaded, source)
        whisper_settings.require_published_shape(loaded, source, _PROGRAM)
        hf_model = loaded.hf_model
        if not torch.equal(hf_model.proj_out.weight, hf_model.model.decoder.embed_tokens.weight):
            raise UsageError(
                f"The output layer of {source} is not its token embedding, as {_PROGRAM} assumes. "
                "Give --format transformers or ctranslate2."
            )

    def write(self, folder: Path) -> None:
        """Write the file."""
        with (folder / FILE).open("wb") as file:
            self._write_sizes(file)
            filters = np.asarray(self.loaded.extractor.mel_filters, "<f4").T
            _write_integers(file, *filters.shape)
            file.write(filters.tobytes())
            self._write_tokens(file)
            for name, weight in self.loaded.hf_model.model.state_dict().items():
                _write_tensor(file, _openai_name(name), weight)

    def usage(self, folder: Path) -> list[Usage]:
        """Give the command line."""
        return [Usage(_PROGRAM, [shell.command(*self._command(folder), "--file", AUDIO)], "sh")]

    def notes(self) -> list[str]:
        """Say what the file cannot hold."""
        return [
            f"The file has no place for the language or the task, so {_PROGRAM} needs its flags."
        ]

    def consumers(self, folder: Path) -> list[Consumer]:
        """Give whisper.cpp's command."""
        remedy = f"Put its {_COMMAND} on the PATH. conda-forge and Homebrew have it."
        consumer = Consumer(
            name=_PROGRAM,
            run=partial(self._transcribe, folder),
            reference=self.loaded.transcribe_window,
            how_to_install=None if shutil.which(_COMMAND) else remedy,
            known_difference="It computes in fp16 and forbids fewer tokens, which can change a "
            "doubtful word.",
        )
        return [consumer]

    def _write_sizes(self, file: BinaryIO) -> None:
        config = self.loaded.hf_model.config
        _write_integers(
            file,
            _MAGIC,
            config.vocab_size,
            config.max_source_positions,
            config.d_model,
            config.encoder_attention_heads,
            config.encoder_layers,
            config.max_target_positions,
            config.d_model,
            config.decoder_attention_heads,
            config.decoder_layers,
            config.num_mel_bins,
            _FP16,
        )

    def _write_tokens(self, file: BinaryIO) -> None:
        """Write the tokens of text. whisper.cpp knows the special ones that follow them."""
        tokenizer = self.loaded.tokenizer
        tokens = tokenizer.convert_ids_to_tokens(list(range(tokenizer.eos_token_id)))
        byte_of = _byte_of_character()
        _write_integers(file, len(tokens))
        for token in tokens:
            _write_integers(file, len(token))
            file.write(bytes(byte_of[character] for character in token))

    def _command(self, folder: Path) -> list[str]:
        language = self.loaded.prompt.language or "auto"
        words = [_COMMAND, "--model", str(folder / FILE), "--language", language]
        return [*words, "--translate"] if self.loaded.prompt.task == "translate" else words

    def _transcribe(self, folder: Path, clips: Sequence[Floats]) -> list[str]:
        command = self._command(folder)
        command += ["--beam-size", "1", "--best-of", "1", "--no-fallback", "--no-timestamps"]
        command += ["--threads", str(torch.get_num_threads()), "--no-prints", "--output-txt"]
        # Without AVX, flash attention is several times slower. Versions before 1.8 have it off.
        usage = subprocess.run([_COMMAND, "--help"], capture_output=True, timeout=_PATIENCE_SECONDS)
        if b"--no-flash-attn" in usage.stdout + usage.stderr:
            command.append("--no-flash-attn")
        with tempfile.TemporaryDirectory() as work:
            paths = [Path(work, f"{number}.wav") for number in range(len(clips))]
            for path, samples in zip(paths, clips, strict=True):
                path.write_bytes(writing.wav_bytes(samples, self.sample_rate))
                command += ["--file", str(path)]
            ended = subprocess.run(command, capture_output=True, timeout=_PATIENCE_SECONDS)
            if ended.returncode:
                said = " ".join(ended.stderr.decode(errors="replace").splitlines()[-2:])
                raise RuntimeError(f"{_COMMAND} ended with status {ended.returncode}: {said}")
            return [Path(f"{path}.txt").read_text("utf-8", errors="replace") for path in paths]


def _openai_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _byte_of_character() -> dict[str, int]:
    """Invert byte-level BPE's alphabet, in which a byte that does not print has a stand-in."""
    from tokenizers.pre_tokenizers import ByteLevel

    alphabet = sorted(ByteLevel.alphabet())
    printing = [ord(character) for character in alphabet if ord(character) < 256]
    others = [byte for byte in range(256) if byte not in printing]
    return dict(zip(alphabet, printing + others, strict=True))


def _write_integers(file: BinaryIO, *values: int) -> None:
    file.write(struct.pack(f"<{len(values)}i", *values))


def _write_tensor(file: BinaryIO, name: str, weight: Tensor) -> None:
    """Write a tensor in the type and the shape that whisper.cpp has set aside for its name."""
    is_matrix = weight.ndim > 1 and "positional" not in name
    values = weight.cpu().numpy().astype("<f2" if is_matrix else "<f4")
    if ".conv" in name and weight.ndim == 1:
        values = values[:, None]
    _write_integers(file, values.ndim, len(name), _FP16 if is_matrix else _FP32)
    _write_integers(file, *reversed(values.shape))
    file.write(name.encode())
    file.write(values.tobytes())

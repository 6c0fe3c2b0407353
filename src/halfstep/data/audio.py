"""Reading audio files as mono float samples."""

import struct
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from halfstep.runtime.errors import first_line

Floats = NDArray[np.float32]

EXTENSIONS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph", ".nist", ".aiff", ".aif", ".au")
_BLOCK_FRAMES = 1 << 20


class BadAudio(Exception):
    """The file cannot be used. The message is the cause."""


def read(path: Path, max_seconds: float) -> tuple[Floats, int]:
    """The samples in [-1, 1], with channels averaged, and their rate."""
    try:
        if path.is_dir():
            raise BadAudio("it is a folder, not an audio file")
        if not path.stat().st_size:
            raise BadAudio("the file is empty")
        _check_wav_length(path)
        with soundfile.SoundFile(path) as file:
            return _decode(file, max_seconds), file.samplerate
    except FileNotFoundError:
        raise BadAudio("the file does not exist") from None
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(". ")
        raise BadAudio(f"the file is cut short, damaged or not audio ({cause})") from None
    except OSError as error:
        raise BadAudio(f"the file cannot be read ({error.strerror})") from None
    except (ValueError, TypeError) as error:
        raise BadAudio(f"the file cannot be read ({first_line(error)})") from None


def _decode(file: soundfile.SoundFile, max_seconds: float) -> Floats:
    # A stream's header has no length, and an MP3's is an estimate.
    declared = file.frames if file.frames < 1 << 60 and file.format != "MP3" else 0
    limit = max_seconds * file.samplerate
    blocks, frames = [], 0
    while max(frames, declared) <= limit:
        block = file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)
        blocks.append(block[:, 0] if file.channels == 1 else block.mean(axis=1))
        frames += len(block)
        if len(block) < _BLOCK_FRAMES:
            break
    else:
        raise BadAudio(f"it lasts over the limit of {max_seconds:g} s; cut it into shorter clips")
    if frames < declared - file.samplerate // 20:
        raise BadAudio(_cut_short(frames / declared))
    samples: Floats = np.concatenate(blocks)
    if not len(samples):
        raise BadAudio("the file holds no samples")
    if not np.isfinite(samples).all():
        raise BadAudio("the file holds NaN or infinite samples")
    return samples


def _cut_short(share: float) -> str:
    return f"the file is cut short: it holds {share:.0%} of the audio that its header declares"


def _check_wav_length(path: Path) -> None:
    """libsndfile reads a half-written WAV without complaint, though its text is then too long."""
    with path.open("rb") as file:
        header = file.read(12)
        if header[:4] != b"RIFF" or header[8:] != b"WAVE":
            return
        while len(chunk := file.read(8)) == 8:
            name, size = struct.unpack("<4sI", chunk)
            if name == b"data":
                present = path.stat().st_size - file.tell()
                streamed = size >= 0x7FFF0000  # programs that write to a pipe put a placeholder
                if not streamed and present < size * 0.99:
                    raise BadAudio(_cut_short(present / size))
                return
            file.seek(size + size % 2, 1)


def resample(samples: Floats, rate: float, new_rate: float) -> Floats:
    resampled: Floats = samples if rate == new_rate else soxr.resample(samples, rate, new_rate)
    return resampled

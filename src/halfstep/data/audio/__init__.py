"""Decoding audio files to mono float samples."""

from halfstep.data.audio.levels import require_sound
from halfstep.data.audio.reading import EXTENSIONS, load, reaches, read, resample, stream
from halfstep.data.audio.source import BadAudio, Floats

__all__ = [
    "EXTENSIONS",
    "BadAudio",
    "Floats",
    "load",
    "reaches",
    "read",
    "require_sound",
    "resample",
    "stream",
]

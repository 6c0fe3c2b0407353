"""Decoding audio files to mono float samples."""

from halfstep.data.audio.decoders import Floats
from halfstep.data.audio.reading import EXTENSIONS, reaches, read, resample, stream
from halfstep.data.audio.source import BadAudio

__all__ = ["EXTENSIONS", "BadAudio", "Floats", "reaches", "read", "resample", "stream"]

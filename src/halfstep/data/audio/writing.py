"""Encoding samples as an audio file."""

import io

import numpy as np
import soundfile

from halfstep.data.audio.source import Floats


def wav_bytes(samples: Floats, rate: int) -> bytes:
    """Encode ``(samples,)`` as a 16-bit WAV file, turned down if it would clip."""
    peak = max(float(np.abs(samples).max(initial=0)), 1.0)
    content = io.BytesIO()
    soundfile.write(content, samples / peak, rate, "PCM_16", format="WAV")
    return content.getvalue()

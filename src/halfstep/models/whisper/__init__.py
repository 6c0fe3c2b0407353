"""Training transformers' Whisper without paying for the silence that fills its 30 s window.

The encoder attends to that silence, and has learnt to park attention on a few positions in it, the
*attention sinks*. So dropping it trains another model than the one that ``generate`` runs. Here the
sinks are kept, and the rest of the silence is represented by a random sample, each of whose keys
counts for as many as it represents.

The reference implementation is the transformers model. With all of the silence in the sample, the
result is the same.
"""

from halfstep.models.whisper.model import Draws, Whisper
from halfstep.models.whisper.silence import find_sinks

__all__ = ["Draws", "Whisper", "find_sinks"]

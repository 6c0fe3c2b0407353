"""What the formats for Whisper share: its decoding settings, and the shape that others assume."""

from pathlib import Path

from halfstep.recipes.whisper import alignment
from halfstep.recipes.whisper.recogniser import WhisperRecogniser
from halfstep.runtime.errors import UsageError

_WINDOW_SECONDS = 30
_NO_TIMESTAMPS_BY_VOCABULARY_SIZE = {51864: 50362, 51865: 50363, 51866: 50364}
"""The three vocabularies of OpenAI's models, each with the last token before the timestamps."""
_MAX_INITIAL_TIMESTAMP = 50


def complete_generation_config(whisper: WhisperRecogniser) -> None:
    """Fill in what word times and long recordings need, and many checkpoints lack."""
    config = whisper.hf_model.generation_config
    config.alignment_heads = [list(head) for head in alignment.alignment_heads(whisper.hf_model)]
    fallbacks = {
        "prev_sot_token_id": whisper.input_format.previous_text_token,
        "max_initial_timestamp_index": _MAX_INITIAL_TIMESTAMP,
        "max_length": whisper.hf_model.config.max_target_positions,
        "suppress_tokens": [],
        "begin_suppress_tokens": [],
    }
    for name, value in fallbacks.items():
        if getattr(config, name, None) is None:
            setattr(config, name, value)


def require_published_shape(whisper: WhisperRecogniser, source: Path, program: str) -> None:
    """Refuse a Whisper that differs from OpenAI's where ``program`` takes that for granted."""
    config = whisper.hf_model.config
    no_timestamps = whisper.hf_model.generation_config.no_timestamps_token_id
    if _NO_TIMESTAMPS_BY_VOCABULARY_SIZE.get(config.vocab_size, -1) != no_timestamps:
        problem = f"a vocabulary of its own, with {config.vocab_size:,} tokens"
    elif whisper.window_seconds != _WINDOW_SECONDS:
        problem = f"a window of {whisper.window_seconds:g} s"
    else:
        return
    raise UsageError(
        f"{source} has {problem}, and {program} assumes OpenAI's. Give --format transformers."
    )

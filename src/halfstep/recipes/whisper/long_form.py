"""Reading a long recording as OpenAI's Whisper, faster-whisper and whisper.cpp do.

They let the model's timestamp tokens say where the next window starts, and give it the text so far.
``transcribe`` does neither, so it would not show that fine-tuning has broken them.
"""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from halfstep.data.audio import Floats
from halfstep.ops.multi_head import without_cudnn
from halfstep.recipes.whisper.recogniser import WhisperRecogniser

_SECONDS_A_TIMESTAMP = 0.02
_LEAST_ADVANCE = 0.2
"""As a share of the window. It bounds the work for a model whose timestamps are wrong."""


class Segment(NamedTuple):
    """A stretch of text between two timestamps, in seconds."""

    start: float
    end: float
    tokens: list[int]


class Decoding(NamedTuple):
    """What the decoder is told to do."""

    language: str
    task: str


@torch.no_grad()
@without_cudnn()
def generate(
    recogniser: WhisperRecogniser,
    windows: Sequence[Floats],
    decodings: Sequence[Decoding],
    *,
    timestamps: bool = False,
    previous: Sequence[int] = (),
    token_limit: int | None = None,
) -> list[list[int]]:
    """Decode windows greedily, all with one task, and give the tokens of text and time of each."""
    hf_model = recogniser.hf_model
    arguments: dict[str, Any] = {}
    if recogniser.prompt.language_tokens:
        arguments["language"] = [f"<|{decoding.language}|>" for decoding in decodings]
        arguments["task"] = decodings[0].task
    prompt_length = len(recogniser.prompt.tokens(decodings[0].language))
    marker = recogniser.input_format.previous_text_token
    most_tokens = recogniser.input_format.max_tokens // 2
    if previous and marker is not None:
        context = [marker, *previous[prompt_length + 2 - most_tokens :]]
        arguments["prompt_ids"] = torch.tensor(context, device=hf_model.device)

    outputs = importlib.import_module("transformers.modeling_outputs")
    sequences = hf_model.generate(
        encoder_outputs=outputs.BaseModelOutput(last_hidden_state=recogniser.encode(windows)),
        return_timestamps=timestamps,
        max_new_tokens=min(token_limit or most_tokens, most_tokens),
        force_unique_generate_call=True,
        **arguments,
    )
    start = hf_model.generation_config.decoder_start_token_id
    first_special = recogniser.tokenizer.eos_token_id
    first_timestamp = _first_timestamp(recogniser)
    written = []
    for row in sequences.tolist():
        after_context = row[row.index(start) :] if start in row else row
        written.append([t for t in after_context if not first_special <= t < first_timestamp])
    return written


def has_timestamps(recogniser: WhisperRecogniser) -> bool:
    """Tell whether the vocabulary has timestamp tokens."""
    return bool(_first_timestamp(recogniser) < recogniser.hf_model.config.vocab_size)


def text_of(recogniser: WhisperRecogniser, tokens: Sequence[int]) -> str:
    """Give the text of some tokens, without their timestamps."""
    words = [token for token in tokens if token < recogniser.tokenizer.eos_token_id]
    return recogniser.input_format.decode(words)


def read(recogniser: WhisperRecogniser, samples: Floats, decoding: Decoding) -> list[Segment]:
    """Transcribe a recording window by window, greedily, and without retrying a window."""
    rate = recogniser.sample_rate
    window_seconds = recogniser.window_seconds
    timestamps = has_timestamps(recogniser)
    segments: list[Segment] = []
    previous: list[int] = []
    position = 0
    while position < len(samples):
        window = samples[position : position + round(window_seconds * rate)]
        [tokens] = generate(
            recogniser, [window], [decoding], timestamps=timestamps, previous=previous
        )
        found, advance = split(tokens, _first_timestamp(recogniser), len(window) / rate)
        offset = position / rate
        for segment in found:
            segments.append(Segment(offset + segment.start, offset + segment.end, segment.tokens))
            previous += segment.tokens
        position += round(max(advance, _LEAST_ADVANCE * window_seconds) * rate)
    return segments


def split(
    tokens: Sequence[int], first_timestamp: int, seconds: float
) -> tuple[list[Segment], float]:
    """Give a window's segments, and the time at which the next window starts.

    A segment that is opened and not closed is left to the next window, unless it is the only one.
    """
    segments = []
    start = 0.0
    first = 0
    is_open = False
    for index, token in enumerate(tokens):
        if token < first_timestamp:
            is_open = True
            continue
        time = (token - first_timestamp) * _SECONDS_A_TIMESTAMP
        if index > first and tokens[index - 1] < first_timestamp:
            segments.append(Segment(start, time, list(tokens[first : index + 1])))
            first = index + 1
            is_open = False
        else:
            first = index
            is_open = True
        start = time
    if not is_open:
        return segments, seconds
    if segments:
        return segments, segments[-1].end
    return [Segment(start, seconds, list(tokens))], seconds


def _first_timestamp(recogniser: WhisperRecogniser) -> int:
    return int(recogniser.hf_model.generation_config.no_timestamps_token_id) + 1

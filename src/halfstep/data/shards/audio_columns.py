"""The forms in which a Parquet or Arrow table holds audio. This imports pyarrow."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import soundfile

from halfstep.data.corpus.lists import headers
from halfstep.runtime.errors import UsageError

_AUDIO_NAMES = (
    *("audio", "wav", "speech", "waveform", "array", "samples", "audiobytes", "audioarray"),
    *("bytes", "flac", "mp3", "ogg", "opus"),
)
_RATE_NAMES = ("samplingrate", "samplerate", "sr", "rate")
_MAX_CHANNELS = 64
_MAX_RATE = 768_000


class AudioColumn(NamedTuple):
    """A column of encoded files, or of samples."""

    name: str
    values: str
    """The name of the leaf with the bytes or the samples, such as ``audio.bytes``."""
    rate: str = ""
    """That of the leaf with the sample rates, if it holds samples."""

    def __str__(self) -> str:
        return ",".join(quote(name, safe="") for name in self)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Invert ``str``."""
        return cls(*map(unquote, text.split(",")))

    def is_filled(self, table: Any) -> list[bool]:
        """Tell of each row whether it has audio here."""
        return list(_leaf(table, self.values).is_valid().to_pylist())

    def encoded(self, batch: Any, row: int) -> bytes:
        """Give a row's audio as a file's bytes, or none."""
        batch = pa.Table.from_batches([batch.slice(row, 1)])
        cell = _leaf(batch, self.values)[0]
        if not cell.is_valid:
            return b""
        if not self.rate:
            return bytes(cell.as_py())
        if isinstance(cell, pa.ExtensionScalar):
            cell = cell.value
        rate = _leaf(batch, self.rate)[0].as_py()
        is_rate = isinstance(rate, int | float) and 1 <= rate <= _MAX_RATE
        return _as_wav(cell.values, round(rate)) if is_rate else b""


def choose(schema: Any, chosen: str | None, source: str) -> AudioColumn | None:
    """Find the column that holds the audio. ``None`` means that the table can only list paths.

    Args:
        schema: The table's.
        chosen: The ``path`` of ``--columns``.
        source: Names the table in messages.
    """
    fields = list(schema)
    if chosen is not None:
        named = [
            field
            for number, field in enumerate(fields, 1)
            if chosen.lower() in (field.name.lower(), str(number))
        ]
        return _as_audio(named[0], schema, source) if named else None

    described = [field for field in fields if pa.types.is_struct(field.type)]
    usual = [field for field in fields if headers.plain(field.name) in _AUDIO_NAMES]
    binary = [field for field in fields if _is_binary(field.type)]
    pictures = {name for name, kind in _features(schema).items() if kind.get("_type") == "Image"}
    for candidates in ([*described, *usual], binary):
        forms = [_as_audio(field, schema, source) for field in candidates]
        found = [form for form in dict.fromkeys(forms) if form and form.name not in pictures]
        found = [form for form in found if form.name == "audio"] or found
        if len(found) > 1:
            names = ", ".join(form.name for form in found)
            raise UsageError(
                f"Several columns of {source} hold audio: {names}. Choose one, as in --columns "
                f"path={found[0].name}."
            )
        if found:
            return found[0]
    return None


def leaves(fields: Iterable[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the name and type of each column, with a struct's members in its place."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def is_small(kind: Any) -> bool:
    """Tell whether a type's values are strings or numbers, which a list's cells could be."""
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    is_string = kind in (pa.string(), pa.large_string(), pa.string_view())
    is_number = pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64(), pa.bool_())
    return bool(is_string or is_number)


def class_names(schema: Any) -> dict[str, list[str]]:
    """Give the names of the numbers in each column that ``datasets`` calls a ``ClassLabel``."""
    return {
        name: kind["names"]
        for name, kind in _features(schema).items()
        if kind.get("_type") == "ClassLabel" and isinstance(kind.get("names"), list)
    }


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: kind for name, kind in features.items() if isinstance(kind, dict)}
    return {}


def _as_audio(field: Any, schema: Any, source: str) -> AudioColumn | None:
    is_struct = pa.types.is_struct(field.type)
    for name, kind in leaves([field]):
        if is_struct and headers.plain(name.rpartition(".")[2]) not in _AUDIO_NAMES:
            continue
        if _is_binary(kind):
            return AudioColumn(field.name, name)
        if _holds_samples(kind):
            for rate, _ in [*leaves([field]), *leaves(schema)]:
                if headers.plain(rate.rpartition(".")[2]) in _RATE_NAMES:
                    return AudioColumn(field.name, name, rate)
            raise UsageError(
                f"Column {field.name} of {source} holds samples, but nothing says at which rate. "
                "Add a column sampling_rate."
            )
    return None


def _is_binary(kind: Any) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _holds_samples(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if not pa.types.is_nested(kind) or not hasattr(kind, "value_type"):
        return False
    inner = kind.value_type
    return pa.types.is_floating(inner) or pa.types.is_integer(inner) or _holds_samples(inner)


def _leaf(table: Any, name: str) -> Any:
    while name not in table.column_names:
        if not any(pa.types.is_struct(field.type) for field in table.schema):
            raise KeyError(f"it has no column {name}")
        table = table.flatten()
    return table.column(name)


def _as_wav(values: Any, rate: int) -> bytes:
    """Encode samples, or a list of them for each channel or each frame, without loss."""
    if pa.types.is_nested(values.type):
        samples = values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), -1)
        samples = samples.T if len(samples) <= _MAX_CHANNELS else samples
    else:
        samples = values.to_numpy(zero_copy_only=False)
    file = io.BytesIO()
    if samples.dtype == np.int16:
        soundfile.write(file, samples, rate, "PCM_16", format="WAV")
    else:  # wider integers have no known scale, and the reader of audio finds and says it
        soundfile.write(file, samples.astype(np.float32), rate, "FLOAT", format="WAV")
    return file.getvalue()

"""PyTorch's file format from before version 1.6, which most published speech models are in.

PyTorch 2.16 reads it only without ``weights_only``, and would then run the code that is pickled in
it. So such a file is repacked into the zip format. Its pickles are only disassembled for that.

The file is five pickles: a magic number, a version, the system's properties, the content, and the
keys of the storages. Then comes each storage, as its number of elements and its bytes.
"""

import io
import pickle
import pickletools
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_HEADER_PICKLES = 3
_COUNT_BYTES = 8
_ELEMENT_BYTES = {
    "torch ComplexDoubleStorage": 16,
    "torch ComplexFloatStorage": 8,
    "torch DoubleStorage": 8,
    "torch FloatStorage": 4,
    "torch HalfStorage": 2,
    "torch BFloat16Storage": 2,
    "torch LongStorage": 8,
    "torch IntStorage": 4,
    "torch ShortStorage": 2,
    "torch CharStorage": 1,
    "torch ByteStorage": 1,
    "torch BoolStorage": 1,
}
_REFERENCE_OPERATIONS = 7
"""Those that make ``("storage", type, key, device, elements, None)``."""


class _Operation(NamedTuple):
    """One of a pickle's instructions, with its argument and its offset in the file."""

    name: str
    argument: Any
    offset: int


class _Storage(NamedTuple):
    """What the content says of a storage."""

    elements: int
    element_bytes: int


def as_zip(file: BinaryIO) -> BinaryIO:
    """Repack a file that is in this format, and give any other as it is."""
    is_legacy = file.read(len(_MAGIC)) == _MAGIC
    file.seek(0)
    if not is_legacy:
        return file

    for _ in range(_HEADER_PICKLES):
        list(_operations(file))
    start = file.tell()
    operations = list(_operations(file))
    if _has_storage_views(operations):  # which the zip format lacks
        file.seek(0)
        return file
    content, storages = _read_content(file, start, operations)
    keys = [key for _, key, _ in _operations(file) if isinstance(key, str)]

    repacked = io.BytesIO()
    with zipfile.ZipFile(repacked, "w") as archive:
        archive.writestr("archive/version", "3\n")
        archive.writestr("archive/data.pkl", content)
        for key in keys:
            archive.writestr(f"archive/data/{key}", _read_storage(file, storages[key]))
    repacked.seek(0)
    return repacked


def _has_storage_views(operations: list[_Operation]) -> bool:
    """Tell whether a reference ends in a view's key, offset and size, as up to PyTorch 0.4.0."""
    names = [operation.name for operation in operations]
    return ("TUPLE3", "TUPLE", "BINPERSID") in zip(names, names[1:], names[2:], strict=False)


def _read_content(
    file: BinaryIO, start: int, operations: list[_Operation]
) -> tuple[bytes, dict[str, _Storage]]:
    """Give the pickle just read as the zip format has it, and the storages that it refers to.

    The one difference is that a reference there lacks the final ``None``, which takes a byte.
    """
    end = file.tell()
    storages = {}
    surplus_offsets = []
    for number, operation in enumerate(operations):
        reference = operations[max(number - _REFERENCE_OPERATIONS, 0) : number]
        if operation.name == "BINPERSID" and reference[0].argument == "storage":
            _, kind, key, _, elements, none, _ = reference
            storages[key.argument] = _Storage(elements.argument, _ELEMENT_BYTES[kind.argument])
            surplus_offsets.append(none.offset)

    file.seek(start)
    content = bytearray(file.read(end - start))
    for offset in reversed(surplus_offsets):
        del content[offset - start]
    return bytes(content), storages


def _operations(file: BinaryIO) -> Iterator[_Operation]:
    """Disassemble the next pickle. A value that it repeats from its memo is given again."""
    memo: dict[Any, Any] = {}
    latest = None
    for opcode, argument, offset in pickletools.genops(file):
        if opcode.name.endswith("PUT"):
            memo[argument] = latest
        else:
            latest = memo[argument] if opcode.name.endswith("GET") else argument
            yield _Operation(opcode.name, latest, offset or 0)


def _read_storage(file: BinaryIO, storage: _Storage) -> bytes:
    elements = int.from_bytes(file.read(_COUNT_BYTES), "little")
    size = storage.elements * storage.element_bytes
    content = file.read(size)
    if elements != storage.elements or len(content) != size:
        raise ValueError("a storage is incomplete")
    return content

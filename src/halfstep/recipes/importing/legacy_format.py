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
_STORAGE_FIELDS = 5
"""A reference to a storage is ``("storage", type, key, device, elements, view)``."""
_VIEW_OPERATIONS = 4
"""Those that make a view's ``(key, first element, elements)``. A view of ``None`` takes one."""


class _Operation(NamedTuple):
    """One of a pickle's instructions, with its argument and its offset in the file."""

    name: str
    argument: Any
    offset: int


class _Storage(NamedTuple):
    """What the content says of a storage."""

    elements: int
    element_bytes: int


class _Edit(NamedTuple):
    """New bytes for those between two offsets in the file."""

    start: int
    end: int
    replacement: bytes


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


def _read_content(
    file: BinaryIO, start: int, operations: list[_Operation]
) -> tuple[bytes, dict[str, _Storage]]:
    """Give the pickle just read as the zip format has it, and the storages that it refers to."""
    end = file.tell()
    storages = {}
    edits = []
    for number, operation in enumerate(operations):
        if operation.name != "BINPERSID":
            continue
        reference_end = number - 1
        has_view = operations[reference_end - 1].name == "TUPLE3"
        view_start = reference_end - (_VIEW_OPERATIONS if has_view else 1)
        fields = operations[max(view_start - _STORAGE_FIELDS, 0) : view_start]
        if fields[0].argument != "storage":
            continue
        _, kind, key, _, elements = fields
        storages[key.argument] = _Storage(elements.argument, _ELEMENT_BYTES[kind.argument])

        # The zip format's references have no view.
        edits.append(_Edit(operations[view_start].offset, operations[reference_end].offset, b""))
        if has_view:
            first_element = operations[view_start + 1].argument
            edits.append(_shift_tensor(operations, number + 1, first_element))

    file.seek(start)
    content = bytearray(file.read(end - start))
    for edit in reversed(edits):
        content[edit.start - start : edit.end - start] = edit.replacement
    return bytes(content), storages


def _shift_tensor(operations: list[_Operation], number: int, elements: int) -> _Edit:
    """Add to a tensor's offset in its storage, which the operation of this number gives.

    Up to PyTorch 0.4.0, a tensor could lie in a view of a storage, and count from its start.
    """
    storage_offset = operations[number]
    pickled = pickle.dumps(storage_offset.argument + elements, protocol=2)
    without_header_and_stop = pickled[2:-1]
    return _Edit(storage_offset.offset, operations[number + 1].offset, without_header_and_stop)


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

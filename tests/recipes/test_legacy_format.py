"""Repacking PyTorch's format from before version 1.6."""

import io
import zipfile

import pytest
import torch
from torch import nn

from halfstep.recipes.importing import legacy_format, reading
from halfstep.runtime.errors import UsageError

DTYPES = (
    *(torch.complex128, torch.complex64, torch.float64, torch.float32, torch.float16),
    *(torch.bfloat16, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


def in_legacy_format(content):
    file = io.BytesIO()
    torch.save(content, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


def loaded(legacy_bytes):
    repacked = legacy_format.as_zip(io.BytesIO(legacy_bytes))
    assert zipfile.is_zipfile(repacked)
    repacked.seek(0)
    return torch.load(repacked, weights_only=True)


def test_every_dtype_view_and_shape_comes_back():
    matrix = torch.randn(6, 5)
    tensors = {str(dtype): (5 * torch.rand(7)).to(dtype) for dtype in DTYPES}
    tensors |= {"matrix": matrix, "part": matrix[2:, 1::2].T, "parameter": nn.Parameter(matrix[0])}
    tensors |= {"scalar": torch.tensor(3.0), "empty": torch.zeros(0, 4)}
    torch.testing.assert_close(loaded(in_legacy_format(tensors)), tensors, rtol=0, atol=0)


def test_hundreds_of_tensors_and_plain_data_come_back():
    tensors = [torch.randn(number) for number in range(300)]
    plain = {"storage": None, "step": 2**40, "names": ("storage", "é", None)}
    actual_plain, actual_tensors = loaded(in_legacy_format((plain, tensors)))
    assert actual_plain == plain
    torch.testing.assert_close(actual_tensors, tensors, rtol=0, atol=0)


def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path):
    whole = in_legacy_format(nn.Linear(3, 2).state_dict())
    path = tmp_path / "weights.pt"
    for length in [*range(0, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match="cut short"):
            reading.read(path)


def test_tensors_in_a_view_of_a_storage_come_back():
    values = torch.arange(250.0)
    whole = in_legacy_format({"weight": values[:2], "bias": values[3:9:2], "step": 7})
    no_view = b"K\xfaNt"  # 250 elements, and None
    view = b"K\xfaU\x01vq\xf0K\xf0K\x0a\x87q\xf1t"  # ("v", from 240, 10 elements), memoised

    content = loaded(whole.replace(no_view, view))

    assert content["weight"].tolist() == [240, 241]
    assert content["bias"].tolist() == [243, 245, 247]
    assert content["step"] == 7


def test_a_whole_pickled_model_is_refused_as_code(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(in_legacy_format(nn.Linear(3, 2)))
    with pytest.raises(UsageError, match=r"pickled code \(torch.nn.modules.linear.Linear\)"):
        reading.read(path)

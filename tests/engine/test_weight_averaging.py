"""The mean of several checkpoints' weights."""

import torch

from halfstep.checkpoint import weights


def test_each_kind_of_tensor_is_averaged_in_its_own_dtype():
    first = {"count": torch.tensor(1), "half": torch.tensor(6e4).half(), "turn": torch.tensor(0.5j)}
    second = {**first, "count": torch.tensor(4), "turn": torch.tensor(0.5 + 1j)}
    expected = {**first, "count": torch.tensor(2), "turn": torch.tensor(0.25 + 0.75j)}
    torch.testing.assert_close(weights.average([first, second]), expected, rtol=0, atol=0)

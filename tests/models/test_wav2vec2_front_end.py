"""wav2vec2's first convolution in half precision."""

import pytest
import torch
from torch import nn

from halfstep.models.wav2vec2 import front_end
from halfstep.ops.packing import Packing


class HighPass(nn.Module):
    """One layer as transformers has it, whose filter leaves a thousandth of a low tone."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 1, kernel_size=10, stride=5, bias=False)
        self.layer_norm = nn.GroupNorm(1, 1)
        self.activation = nn.GELU()
        self.conv.weight.data = torch.tensor([[[0.3, -0.6, 0.3, 0, 0, 0, 0, 0, 0, 0]]])

    def forward(self, waves):
        return self.activation(self.layer_norm(self.conv(waves[:, None])))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("as_lengths", [list, torch.tensor], ids=["chunks", "batch"])
def test_a_quiet_band_survives_beside_a_loud_one(dtype, as_lengths):
    original = nn.Module()
    original.conv_layers = nn.ModuleList([HighPass()])
    model = front_end.FrontEnd(original)
    times = torch.arange(2000)
    waves = (torch.sin(0.05 * times) + 0.005 * torch.sin(2.0 * times))[None]
    expected = original.conv_layers[0](waves)[0].T

    with torch.autocast("cpu", dtype):
        output = model(waves, as_lengths([2000]), Packing.of([len(expected)], waves.device))

    assert output.dtype == dtype
    assert (output - expected).norm() < 0.01 * expected.norm()

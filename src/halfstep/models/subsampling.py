"""The Conformer's front end: two strided convolutions that keep one frame in four."""

from torch import Tensor, nn

from halfstep.ops.fusion import can_fuse, has_tensor_cores
from halfstep.ops.packing import Packing, pad_or_trim
from halfstep.ops.strided_convolutions import strided_convolutions, strided_convolutions_in_triton
from halfstep.runtime.autocast import to_autocast_dtype

MIN_FRAMES = 7
"""The receptive field: the shortest input that gives an output frame."""

_STRIDE = 4


def subsampled_length(length: int) -> int:
    """Compute what two unpadded convolutions of kernel 3 and stride 2 leave of ``length``."""
    after_first = (length - 1) // 2
    return max((after_first - 1) // 2, 0)


def input_length(subsampled: int) -> int:
    """Compute how many input frames are read for ``subsampled`` output frames."""
    return _STRIDE * (subsampled - 1) + MIN_FRAMES


class Subsampling(nn.Module):
    """Two convolutions over time and frequency, and a linear layer to the model's width."""

    def __init__(self, bands: int, channels: int, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, channels, kernel_size=3, stride=2)
        self.second = nn.Conv2d(channels, channels, kernel_size=3, stride=2)
        self.out = nn.Linear(subsampled_length(bands) * channels, width)

    def forward(self, features: Tensor, packing: Packing) -> Tensor:
        """Map ``(batch, time, bands)`` to ``(frames, width)``, packed by the subsampled lengths."""
        features = pad_or_trim(features, input_length(packing.time))
        if features.requires_grad:
            x = self.reference(features, packing)
        elif can_fuse(features, self.first, self.second) and has_tensor_cores(features):
            x = self.convolve_in_triton(features, packing)
        elif features.is_cpu:
            x = self.convolve_by_matmuls(features, packing)
        else:
            x = self.reference(features, packing)
        output: Tensor = self.out(x)
        return output

    def reference(self, features: Tensor, packing: Packing) -> Tensor:
        """Run PyTorch's convolutions: ``(frames, bands / 4 * channels)``."""
        x = self.first(features.unsqueeze(1)).relu()
        x = self.second(x).relu()
        return packing.pack(x.permute(0, 2, 3, 1)).flatten(1)

    def convolve_in_triton(self, features: Tensor, packing: Packing) -> Tensor:
        """Compute the same as ``reference`` on a GPU, from packed frames."""
        [features] = to_autocast_dtype(features)
        by_frame = packing.pack(features.unfold(1, MIN_FRAMES, _STRIDE).mT)  # (frames, 7, bands)
        places = subsampled_length(features.shape[2])
        x = strided_convolutions_in_triton(by_frame, places, self.first, self.second)
        return x.view(len(by_frame), -1)

    def convolve_by_matmuls(self, features: Tensor, packing: Packing) -> Tensor:
        """Compute the same as ``reference`` on a CPU, from real frames only."""
        [features] = to_autocast_dtype(features)
        by_frame = packing.pack(features.unfold(1, MIN_FRAMES, _STRIDE))  # (frames, bands, 7)
        windows = by_frame.unfold(1, MIN_FRAMES, _STRIDE)  # (frames, bands / 4, 7, 7)
        return strided_convolutions(windows, self.first, self.second).view(len(windows), -1)

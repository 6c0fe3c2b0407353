"""A GPU for machines without one, on which halfstep's own code runs unchanged.

    with fake_gpu.installed() as gpu:
        stepper = Stepper(model.to("cuda"), ...)
        with gpu.counting() as counts:
            stepper.step(batch)

Tensors are CUDA's as far as PyTorch can tell, so its autocast rules and its branches for CUDA
apply. Streams, events, graphs and pinned memory follow CUDA's rules. The CPU computes the values,
and Triton's interpreter those of the kernels. With ``computes=False`` there are only shapes, and a
model of any size runs in seconds.

It cannot show speed, memory use, races inside a kernel, or which kernels cuBLAS and cuDNN choose.
"""

from fake_gpu.cuda_api import FakeGpu, installed
from fake_gpu.device import why_unavailable
from fake_gpu.tensors import GPU
from fake_gpu.timeline import Counts, Race

__all__ = ["GPU", "Counts", "FakeGpu", "Race", "installed", "why_unavailable"]

"""A model that fills a device waits on the host, if several processes are to train it."""

from contextlib import nullcontext

import pytest
from torch import nn

from halfstep.runtime import distributed, placement
from halfstep.runtime.system import memory


@pytest.mark.parametrize(
    ("ranks", "capacity", "is_for_training", "device"),
    [
        (2, 500, True, "cpu"),
        (2, 5000, True, "meta"),
        (1, 500, True, "meta"),
        (2, 500, False, "meta"),
    ],
)
def test_only_a_model_that_can_be_sharded_waits(
    monkeypatch, ranks, capacity, is_for_training, device
):
    monkeypatch.setattr(distributed, "current", lambda: distributed.World(size=ranks))
    monkeypatch.setattr(memory, "capacity", lambda _device, limit: capacity)
    model = nn.Linear(10, 10)
    with placement.for_training() if is_for_training else nullcontext():
        placement.place(model, "meta")
    assert model.weight.device.type == device

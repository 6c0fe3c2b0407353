"""A GAN on two real processes, which run this file."""

import math
import os
import sys
from pathlib import Path

import pytest
import torch
from gans import LOSSES, clips, gan, gan_stepper, published_step, sgd, without_row
from support import event_kinds, finish, torchrun

pytestmark = pytest.mark.slow


def share_of(rank):
    return clips(rank, rows=6 if rank == 0 else 2)


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gan")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.setenv("HALFSTEP_TIMEOUT_SECONDS", "60")
        finish(torchrun(2, __file__, folder))
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    ("scenario", "batches", "events"),
    [
        ("healthy", [share_of(0), share_of(1)], []),
        ("no batch", [share_of(1)], []),
        ("bad in the second phase", [share_of(0), without_row(share_of(1), 1)], ["data"]),
        ("out of memory in the second phase", [share_of(0), share_of(1)], ["memory"]),
    ],
)
def test_the_update_and_the_parts_are_those_of_one_process(by_rank, scenario, batches, events):
    reference = gan(batch_norm=False)
    distances = [(reference["g"](one["mel"]) - one["audio"]).abs() for one in batches]
    parts = published_step(reference, sgd(reference), *batches)
    parts["l1"] = torch.cat(distances).mean().item()
    for recorded in by_rank:
        assert recorded[scenario]["events"] == events
        assert recorded[scenario]["parts"] == pytest.approx(parts, rel=1e-5)
        torch.testing.assert_close(recorded[scenario]["weights"], reference.state_dict())


def test_a_shared_pass_with_batch_norm_outlasts_the_broadcast_of_buffers(by_rank):
    first, second = (recorded["batch norm"] for recorded in by_rank)
    assert first["events"] == []
    assert first["weights"]["g.1.num_batches_tracked"] == 1
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


def record(batches, losses=LOSSES, batch_norm=False):
    model = gan(batch_norm=batch_norm)
    report = gan_stepper(model, sgd(model), losses=losses).step(*batches)
    return {"events": event_kinds(report), "parts": report.parts, "weights": model.state_dict()}


def record_all(folder, rank):
    def g_loss_for_4_rows(model, batch):
        if len(batch["mel"]) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return LOSSES["g"](model, batch)

    batch = share_of(rank)
    bad = batch | {"weight": torch.tensor([1, math.nan])} if rank == 1 else batch
    recorded = {
        "healthy": record([batch]),
        "no batch": record([batch] if rank == 1 else []),
        "bad in the second phase": record([bad]),
        "out of memory in the second phase": record([batch], LOSSES | {"g": g_loss_for_4_rows}),
        "batch norm": record([batch], batch_norm=True),
    }
    torch.save(recorded, folder / f"{rank}.pt")


if __name__ == "__main__":
    record_all(Path(sys.argv[1]), int(os.environ["RANK"]))

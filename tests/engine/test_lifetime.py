"""A Stepper that is dropped frees its model at once, without the garbage collector."""

import weakref

from support import mean_loss, mlp, regression, sgd

from halfstep.runtime.system.garbage import uncollected


def train_and_drop(run_dir):
    model = mlp()
    with sgd(model, mean_loss, "fp32", run_dir=run_dir) as stepper:
        for batch in stepper.over([regression(), regression()]):
            stepper.step(batch)
    return weakref.ref(model)


def test_a_dropped_stepper_frees_its_model(tmp_path):
    train_and_drop(tmp_path / "first")  # PyTorch's lazy imports keep the frames that led to them
    with uncollected():
        assert train_and_drop(tmp_path / "second")() is None

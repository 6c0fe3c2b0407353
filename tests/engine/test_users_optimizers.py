"""Optimizers and schedulers as other people's code has them, and when they fail."""

import copy
import signal
import threading

import pytest
import torch
from gans import LOSSES, adamw, clips, gan, gan_stepper
from support import flat_parameters, mean_loss, mlp, regression, snapshot
from torch import nn

import halfstep
from halfstep import Stepper, TrainingError, UsageError
from halfstep.checkpoint import growth
from halfstep.engine.step import update
from halfstep.optim import muon


def model_of(seed=0):
    torch.manual_seed(seed)
    return mlp()


class Homemade(torch.optim.Optimizer):
    """Keeps a count outside its state dict, and may fail after its first parameter."""

    def __init__(self, parameters, fails_at=None):
        super().__init__(parameters, {"lr": 0.1})
        self.count = 0
        self.fails_at = fails_at
        self.lock = threading.Lock()

    @torch.no_grad()
    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            parameter -= momentum.add_(parameter.grad) * self.param_groups[0]["lr"] / self.count
            if self.count == self.fails_at:
                raise ValueError("half-way")


def test_a_frameworks_own_optimizer_step_afterwards_changes_nothing():
    model = model_of()
    optimizer = torch.optim.AdamW(model.parameters())
    Stepper(model, optimizer, mean_loss, "fp32").step(regression())
    before = snapshot(model, optimizer)
    optimizer.step()
    assert snapshot(model, optimizer) == before


@pytest.mark.parametrize("fails_at", [1, 3])
def test_an_update_that_fails_half_way_is_undone(fails_at):
    model = nn.Sequential(nn.BatchNorm1d(regression()["x"].shape[1]), model_of())
    optimizer = Homemade(model.parameters(), fails_at)
    stepper = Stepper(model, optimizer, mean_loss, "fp32", scheduler=lambda step: 0.5)
    for _ in range(fails_at - 1):
        stepper.step(regression())
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match="half-way"):
        stepper.step(regression())
    assert snapshot(model, optimizer) == before
    assert optimizer.count == stepper.steps == fails_at - 1
    optimizer.fails_at = None
    assert stepper.step(regression()).step == fails_at


def test_when_the_second_optimizer_fails_half_way_the_first_is_undone_too():
    model = gan()
    optimizers = adamw(model) | {"g": Homemade(model["g"].parameters(), fails_at=2)}
    stepper = gan_stepper(model, optimizers)
    stepper.step(clips())
    before = snapshot(model, *optimizers.values())
    with pytest.raises(ValueError, match="half-way"):
        stepper.step(clips())
    assert snapshot(model, *optimizers.values()) == before


@pytest.mark.parametrize("kind", ["AdamW", "Muon", "too large"])
def test_known_or_large_optimizers_cost_nothing_after_their_first_update(kind, monkeypatch):
    takes = []

    def take(*_, **__):
        takes.append(None)
        return kind != "too large"

    monkeypatch.setattr(update.OptimizerSnapshot, "take", take)
    model = model_of()
    optimizer = {
        "AdamW": torch.optim.AdamW(model.parameters()),
        "Muon": muon.for_model(model, 0.01, orthogonal=True, ends=()),
        "too large": Homemade(model.parameters()),
    }[kind]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    stepper = Stepper(model, optimizer, mean_loss, "fp32", scheduler)
    for _ in range(3):
        stepper.step(regression())
    assert len(takes) == 1


@pytest.mark.parametrize("presses", [1, 2])
def test_one_ctrl_c_waits_for_the_update_so_that_the_run_can_be_saved(
    presses, tmp_path, monkeypatch
):
    def start(**options):
        model = model_of()
        ema = torch.optim.swa_utils.AveragedModel(model)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        options |= {"keep": {"ema": ema}, "after_update": lambda: ema.update_parameters(model)}
        return Stepper(model, optimizer, mean_loss, "fp32", **options), (model, optimizer, ema)

    def sqrt_with_ctrl_c(tensor):  # which Adam calls half-way through its first parameter
        monkeypatch.undo()
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return tensor.sqrt()

    batch = regression()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    stepper, _ = start(run_dir=tmp_path)
    stepper.step(batch)
    monkeypatch.setattr(torch.Tensor, "sqrt", sqrt_with_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        stepper.step(batch)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    if presses == 2:
        with pytest.raises(TrainingError, match="half-way through an update"):
            stepper.save()
        return
    stepper.save()

    undisturbed, expected = start()
    undisturbed.step(batch)
    undisturbed.step(batch)
    resumed, actual = start(run_dir=tmp_path)
    assert (resumed.steps, snapshot(*actual)) == (2, snapshot(*expected))


def test_an_update_that_cannot_be_undone_is_neither_trained_on_nor_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(update, "_MAX_PRECAUTION_BYTES", 0)
    model = model_of()
    stepper = Stepper(model, Homemade(model.parameters(), 2), mean_loss, "fp32", run_dir=tmp_path)
    stepper.step(regression())
    stepper.save()
    saved = flat_parameters(model)
    with pytest.raises(ValueError, match="half-way"):
        stepper.step(regression())
    for action in (stepper.save, stepper.state_dict, lambda: stepper.step(regression())):
        with pytest.raises(TrainingError, match="half-way through an update"):
            action()
    stepper.close()
    with Stepper(model, Homemade(model.parameters()), mean_loss, "fp32", run_dir=tmp_path):
        assert torch.equal(flat_parameters(model), saved)


def test_a_scheduler_that_raises_leaves_the_step_counted():
    class Exhausted:
        def step(self):
            raise ValueError("no steps left")

    model = gan()
    optimizers = adamw(model)
    schedulers = {"d": Exhausted(), "g": torch.optim.lr_scheduler.StepLR(optimizers["g"], 1)}
    stepper = gan_stepper(model, optimizers, scheduler=schedulers)
    with pytest.raises(ValueError, match="no steps left"):
        stepper.step(clips())
    assert stepper.steps == schedulers["g"].last_epoch == 1


class NeedsAnEpoch:
    def step(self, epoch):
        pass


class Stateless:
    def step(self):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": object()}, r"has no step\(\)"),
        ({"scheduler": NeedsAnEpoch()}, "needs arguments"),
        ({"scheduler": lambda step, total: 1.0}, "the step number alone"),
        ({"scheduler": Stateless()}, r"needs state_dict\(\)"),
        ({"optimizer": torch.optim.LBFGS}, "such as a closure"),
        ({"optimizer": iter}, "Give a torch.optim.Optimizer"),
    ],
)
def test_what_could_not_make_a_step_is_refused_at_once(options, message, tmp_path):
    model = model_of()
    optimizer = options.get("optimizer", torch.optim.SGD)(model.parameters())
    with pytest.raises(UsageError, match=message):
        Stepper(model, optimizer, mean_loss, "fp32", options.get("scheduler"), run_dir=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_folder_is_refused_to_another_optimizer_but_not_to_the_same(has_checkpoint, tmp_path):
    def stepper_for(name):
        model = nn.ModuleDict({"a": model_of(), "b": model_of()})
        optimizer = torch.optim.Adam(model[name].parameters())
        return Stepper(model, optimizer, lambda m, x: mean_loss(m[name], x), run_dir=tmp_path)

    first = stepper_for("a")
    if has_checkpoint:
        first._run.state.precision = "fp32"
        first.step(regression())
        first.save()
        first.close()
    with pytest.raises(UsageError, match=r"had 'a\.0\.weight' where it now has 'b\.0\.weight'"):
        stepper_for("b")
    with first, stepper_for("a") as again:
        assert again.steps == first.steps


def test_a_gans_folder_is_refused_to_one_of_its_optimizers(tmp_path):
    model = gan()
    with gan_stepper(model, run_dir=tmp_path) as stepper:
        stepper.save()
    with pytest.raises(UsageError, match=r"optimizers \['d', 'g'\], not one optimizer"):
        Stepper(model, adamw(model)["d"], LOSSES["d"], run_dir=tmp_path)


@pytest.mark.slow
def test_an_optimizers_own_attributes_pass_the_doctor_and_a_resume(tmp_path):
    def train(folder, steps):
        model = model_of()
        optimizer = Homemade(model.parameters())
        with Stepper(model, optimizer, mean_loss, "fp32", run_dir=tmp_path / folder) as stepper:
            while stepper.steps < steps:
                torch.manual_seed(stepper.steps)
                stepper.step(regression())
            stepper.save()
        return model, optimizer

    model, optimizer = train("stopped", 2)
    hook_calls = []
    optimizer.register_step_post_hook(lambda *_: hook_calls.append(None))
    before = snapshot(model, optimizer)
    halfstep.doctor(model, optimizer, mean_loss, [regression()])
    assert (snapshot(model, optimizer), optimizer.count, hook_calls) == (before, 2, [])
    assert snapshot(*train("stopped", 4)) == snapshot(*train("whole", 4))


class Noam:
    """Is no ``Optimizer``, and has a state dict of its own around its inner optimizer's."""

    def __init__(self, parameters):
        self.optimizer = torch.optim.Adam(parameters)
        self.count = 0

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 * min(self.count**-0.5, self.count / 3)
        self.optimizer.step()

    def state_dict(self):
        return {"count": self.count, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.count = state["count"]
        self.optimizer.load_state_dict(state["optimizer"])


class WithoutGroups(Homemade):
    def state_dict(self):
        return {"moments": [self.state[one]["momentum"] for one in self.param_groups[0]["params"]]}

    def load_state_dict(self, state):
        for one, moment in zip(self.param_groups[0]["params"], state["moments"], strict=True):
            self.state[one]["momentum"] = moment


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Noam, WithoutGroups])
def test_an_optimizer_with_a_state_dict_of_its_own_trains_and_resumes(kind, tmp_path):
    batch = regression()
    expected = model_of()
    optimizer = kind(expected.parameters())
    for _ in range(4):
        expected.zero_grad()
        mean_loss(expected, batch).backward()
        optimizer.step()

    for _ in range(2):
        model = model_of()
        optimizer = kind(model.parameters())
        with Stepper(model, optimizer, mean_loss, "fp32", run_dir=tmp_path) as stepper:
            stepper.step(batch)
            stepper.step(batch)
            stepper.save()
    halfstep.doctor(model, optimizer, mean_loss, [batch])
    assert snapshot(model) == snapshot(expected)


@pytest.mark.slow
@pytest.mark.parametrize("adds", ["at the step", "from the step on", "before resuming"])
def test_a_group_that_was_added_in_mid_run_is_resumed(adds, tmp_path):
    def train(folder, steps, is_resumed=False):
        model = model_of()
        body = model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[1:].parameters(), 0.01)
        has_added = False

        def unfreeze():
            optimizer.add_param_group({"params": body.requires_grad_().parameters(), "lr": 0.001})
            return True

        if is_resumed and adds == "before resuming":
            has_added = unfreeze()
        with Stepper(model, optimizer, mean_loss, "fp32", run_dir=tmp_path / folder) as stepper:
            while stepper.steps < steps:
                is_due = stepper.steps == 1 if adds == "at the step" else stepper.steps >= 1
                if is_due and not has_added:
                    has_added = unfreeze()
                torch.manual_seed(stepper.steps)
                stepper.step(regression())
            stepper.save()
        return snapshot(model, optimizer)

    train("stopped", 3)
    assert train("stopped", 5, is_resumed=True) == train("whole", 5)


def test_a_rollback_to_before_a_group_was_added_goes_on_training_it(tmp_path):
    model = model_of()
    optimizer = torch.optim.Adam(model[1:].parameters(), 0.01)
    with Stepper(model, optimizer, mean_loss, "fp32", run_dir=tmp_path, rollbacks=1) as stepper:
        stepper.step(regression())
        optimizer.add_param_group({"params": model[0].parameters()})
        stepper.step(regression())
        with torch.no_grad():
            model[0].weight.fill_(torch.nan)
        assert stepper.step(regression()).step == 0
        assert not optimizer.state
        before = copy.deepcopy(model[0].weight)
        assert stepper.step(regression()).applied
    assert not torch.equal(model[0].weight, before)


def test_the_moments_of_named_optimizers_grow_with_the_model(tmp_path):
    def parts(symbols):
        model = nn.ModuleDict({"d": nn.Embedding(2, 2), "g": nn.Embedding(symbols, 2)})
        losses = {name: lambda m, x, name=name: m[name](x).sum() for name in "dg"}
        return model, adamw(model), losses

    with Stepper(*parts(3), "fp32", run_dir=tmp_path) as stepper:
        stepper.step(torch.arange(2))
        stepper.save()
    model, optimizers, losses = parts(5)
    growth.grow_checkpoints(tmp_path, model, optimizers)
    with Stepper(model, optimizers, losses, "fp32", run_dir=tmp_path) as stepper:
        assert stepper.step(torch.arange(2)).step == 2

"""Whole programs in the manner of well-known training code, against PyTorch's own loop."""

import copy
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gans import adamw, clips, gan
from padded_models import Recogniser, Synthesizer, limited, padded, utterances
from support import distance, flat_parameters, snapshot
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader

from halfstep import Stepper, shared

EPOCHS = 3


class Kill(BaseException):
    """Ends a program at once, without any save."""


def shuffled(examples, batch_size, **options):
    generator = torch.Generator().manual_seed(3)
    return DataLoader(examples, batch_size, shuffle=True, generator=generator, **options)


def d_loss(model, batch):
    fake = model["g"](batch["mel"]).detach()
    return (1 - model["d"](batch["audio"])).square().mean() + model["d"](fake).square().mean()


def g_loss(model, batch):
    fake = model["g"](batch["mel"])
    distances = F.l1_loss(fake, batch["audio"], reduction="none").mean((1, 2))
    mel = (batch["weight"] * distances).mean()
    return (1 - model["d"](fake)).square().mean() + 45 * mel, {"mel": mel}


class Vocoder:
    """HiFi-GAN's program: crops of one size, plain means, an EMA and schedulers by epoch."""

    def __init__(self, bad_field=None, leave_out=None):
        self.model = gan(batch_norm=False)
        self.optimizers = adamw(self.model)
        with torch.no_grad():  # or weight norm's result could not be copied
            self.model["g"](clips()["mel"])
        average = swa_utils.get_ema_multi_avg_fn(0.9)
        self.ema = swa_utils.AveragedModel(self.model["g"], multi_avg_fn=average)
        self.decay = lr_scheduler.ExponentialLR(self.optimizers["g"], 0.8)
        self.plateau = lr_scheduler.ReduceLROnPlateau(self.optimizers["d"], "max", patience=0)
        data = clips(rows=12)
        if bad_field:
            data[bad_field][5] = torch.nan
        self.loader = shuffled([{key: data[key][row] for key in data} for row in range(12)], 4)
        self.leave_out = leave_out
        self.events = []

    def clip(self):
        nn.utils.clip_grad_value_(self.model.parameters(), 0.5)

    def average(self):
        self.ema.update_parameters(self.model["g"])

    @torch.no_grad()
    def end_epoch(self):
        self.plateau.step(F.l1_loss(self.ema(clips()["mel"]), clips()["audio"]).item())
        self.decay.step()

    def plain(self):
        for _ in range(EPOCHS):
            for batch in self.loader:
                if self.leave_out in batch["ids"]:
                    continue
                for name, loss in (("d", d_loss), ("g", lambda *both: g_loss(*both)[0])):
                    self.model.zero_grad()
                    loss(self.model, batch).backward()
                    self.clip()
                    self.optimizers[name].step()
                self.average()
            self.end_epoch()
        return self

    def with_halfstep(self, run_dir=None, kill_at=None, short_of_memory=None):
        losses = {"d": d_loss, "g": g_loss}
        if short_of_memory:
            losses[short_of_memory] = limited(losses[short_of_memory], 2, lambda x: len(x["ids"]))
        stepper = Stepper(
            self.model,
            self.optimizers,
            losses,
            "fp32",
            run_dir=run_dir,
            keep={"ema": self.ema, "plateau": self.plateau, "decay": self.decay},
            before_update=self.clip,
            after_update=self.average,
        )
        with suppress(Kill), stepper:
            for epoch in range(stepper.epoch, EPOCHS):
                for batch in stepper.over(self.loader, epochs=epoch + 1, save_every_steps=2):
                    report = stepper.step(batch)
                    self.events += report.events
                    if report.applied:
                        assert report.parts.keys() == {"d", "g", "mel"}
                    if report.step == kill_at:
                        raise Kill
                self.end_epoch()
        return self

    def state(self):
        return snapshot(self.model, self.ema, self.plateau, self.decay, *self.optimizers.values())

    def weights(self):
        return torch.cat([flat_parameters(self.model), flat_parameters(self.ema)])


@pytest.mark.slow
def test_a_gan_with_an_ema_and_schedulers_has_the_plain_loops_bits_through_kills(tmp_path, capsys):
    for step in (1, 3, 4, 5, 7):
        Vocoder().with_halfstep(tmp_path, kill_at=step)
    assert Vocoder().with_halfstep(tmp_path).state() == Vocoder().plain().state()
    assert "not " not in capsys.readouterr().err


@pytest.mark.parametrize("phase", ["d", "g"])
def test_a_gan_of_plain_means_outlasts_a_lack_of_memory_in_either_phase(phase):
    trained = Vocoder().with_halfstep(short_of_memory=phase)
    assert {event.kind for event in trained.events} == {"memory", "split"}
    assert distance(trained.weights(), Vocoder().plain().weights()) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("field", ["mel", "weight"], ids=["in both phases", "in the second"])
def test_a_gan_of_plain_means_names_its_bad_clip_and_skips_that_batch_whole(field, tmp_path):
    trained = Vocoder(bad_field=field).with_halfstep(tmp_path)
    assert [event.details["examples"] for event in trained.events] == [["clip5"]] * EPOCHS
    assert trained.state() == Vocoder(leave_out="clip5").plain().state()


def tacotron2():
    model = Synthesizer(frames_per_step=2)

    def loss_fn(model, batch):
        return model(batch).mean()

    return model, model.collate, loss_fn, lambda batch: len(batch[0][0])


def icefall():
    def collate(examples):
        examples = sorted(examples, key=lambda example: -len(example["mel"]))
        features, frames = padded(examples, "mel", value=-23.0)
        supervisions = {
            "sequence_idx": torch.arange(len(examples), dtype=torch.int32),
            "start_frame": torch.zeros(len(examples), dtype=torch.int32),
            "num_frames": frames.int(),
            "text": [" ".join(map(str, example["text"].tolist())) for example in examples],
        }
        return {"inputs": features, "supervisions": supervisions}

    def loss_fn(model, batch):
        texts = [list(map(int, text.split())) for text in batch["supervisions"]["text"]]
        targets = torch.tensor([token for text in texts for token in text])
        frames = batch["supervisions"]["num_frames"]
        tokens = torch.tensor([len(text) for text in texts])
        return model(batch["inputs"], frames, targets, tokens) / frames.sum()

    return Recogniser(), collate, loss_fn, lambda batch: len(batch["inputs"])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["none", "memory", "NaN", "both"])
@pytest.mark.parametrize("toolkit", [tacotron2, icefall])
def test_a_toolkits_loader_and_mean_loss_train_as_in_the_plain_loop(toolkit, fault, tmp_path):
    examples = utterances(bad=3 if fault in ("NaN", "both") else None)
    collated_sizes = set()

    def parts():
        torch.manual_seed(0)
        model, collate, loss_fn, rows_of = toolkit()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=2 * EPOCHS)
        return model, collate, loss_fn, rows_of, optimizer, scheduler

    expected, collate, loss_fn, _, optimizer, scheduler = parts()
    loader = shuffled(examples, 4, collate_fn=list)
    for chosen in (chosen for _ in range(EPOCHS) for chosen in loader):
        optimizer.zero_grad()
        loss_fn(
            expected, collate([one for one in chosen if one["mel"].isfinite().all()])
        ).backward()
        optimizer.step()
        scheduler.step()

    def counting(chosen):
        collated_sizes.add(len(chosen))
        return collate(chosen)

    events = []
    for steps in (3, 2 * EPOCHS):
        model, _, _, rows_of, optimizer, scheduler = parts()
        loss = limited(loss_fn, 2 if fault in ("memory", "both") else 4, rows_of)
        with Stepper(model, optimizer, loss, "fp32", scheduler, run_dir=tmp_path) as stepper:
            for batch in stepper.over(shuffled(examples, 4, collate_fn=counting), steps=steps):
                events += stepper.step(batch).events

    error = distance(flat_parameters(model), flat_parameters(expected))
    assert error <= (0 if fault == "none" else 1e-5)
    assert (collated_sizes == {4}) == (fault == "none")
    named = [event.details["examples"] for event in events if event.kind == "data"]
    assert len(named) == (EPOCHS if fault in ("NaN", "both") else 0)
    assert all(name.endswith("(dataset[3])") for [name] in named)


class Quantizer(nn.Module):
    """Its result depends on state that it changes, in all the ways that models do."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)
        self.codebook = nn.Parameter(torch.ones(4), requires_grad=False)
        self.calls = torch.zeros(())
        self.history = []
        self.running = SimpleNamespace(mean=0.0)

    def forward(self, x):
        self.calls += 1
        self.history.append(len(x))
        self.running.mean += x.mean().item()
        self.last = getattr(self, "last", 0.5) + 0.1
        self.codebook.data.lerp_(x.mean(0), 0.3)
        gain = self.calls + len(self.history) + self.running.mean + self.last
        self.attention = self.project(x)
        return self.attention * self.codebook.clone() * gain


def test_a_shared_pass_that_runs_again_starts_from_the_same_state_and_changes_it_once():
    torch.manual_seed(0)
    model = nn.ModuleDict({"d": nn.Linear(4, 1), "g": Quantizer()})
    expected = copy.deepcopy(model)
    generate = shared(lambda model, x: model["g"](x))
    losses = {
        "d": lambda model, x: model["d"](generate(model, x).detach()).square().mean(),
        "g": lambda model, x: (1 - model["d"](generate(model, x))).square().mean(),
    }

    def optimizers_of(model):
        return {name: torch.optim.SGD(model[name].parameters(), 1e-3) for name in "dg"}

    stepper = Stepper(model, optimizers_of(model), losses, "fp32")
    optimizers = optimizers_of(expected)
    for batches in torch.randn(3, 2, 5, 4):
        stepper.step(*batches)
        fakes = torch.cat([expected["g"](x) for x in batches])
        for name, target, inputs in (("d", 0, fakes.detach()), ("g", 1, fakes)):
            expected.zero_grad()
            (target - expected["d"](inputs)).square().mean().backward()
            optimizers[name].step()
    for name in ("calls", "history", "running", "last"):
        assert getattr(model["g"], name) == getattr(expected["g"], name)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())

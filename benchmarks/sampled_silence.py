"""Whether sampling the silence in Whisper's window adds to what a narrow run forgets.

Two short runs take the same steps on accented speech, one of them with ``--whole-window``. Both are
scored in whole windows: by the loss on other accented clips, and on general speech by the KL
divergence from the starting model, which shows damage long before a WER would.
"""

import csv
import tempfile
from pathlib import Path
from typing import NamedTuple

import long_recordings
import numpy as np
import torch
from timing import Row
from workloads import build_recipe, recipe_stepper

from halfstep import Recipe
from halfstep.recipes.whisper.inputs import exact_inputs


class Size(NamedTuple):
    """How much is trained and scored."""

    steps: int
    clips_in_a_step: int
    scored_clips: int


SIZES = {"openai/whisper-tiny": Size(20, 3, 16), "openai/whisper-small": Size(8, 2, 6)}


def write_list(clips: list[long_recordings.Clip], path: Path) -> Path:
    """Write clips as a list, with texts in capitals lowered."""
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [(c.path, c.text.lower() if c.text.isupper() else c.text) for c in clips]
        csv.writer(file).writerows([("path", "text"), *rows])
    return path


@torch.no_grad()
def predictions(recipe: Recipe, indices: range) -> tuple[torch.Tensor, torch.Tensor]:
    """Give the log-probabilities ``(tokens, classes)`` of some clips' labels, and those labels."""
    model = recipe.model
    samples = model.silence_samples
    model.silence_samples = None
    rows = []
    labels = []
    for index in indices:
        [batch] = recipe.data.load([np.array([index])], seed=0, epoch=0)
        inputs = exact_inputs(model, batch, recipe.loss.keywords["prompt"])
        tokens = torch.cat([inputs.prompt[None], inputs.labels], dim=1)
        rows.append(model(inputs.log_mels(), tokens[:, :-1], inputs.scored, inputs.draws))
        labels.append(inputs.labels[0])
    model.silence_samples = samples
    return torch.cat(rows).log_softmax(-1), torch.cat(labels)


def compare(name: str, size: Size, data: Path, folder: Path) -> list[Row]:
    """Train a model both ways, and give a row for each."""
    trained = size.steps * size.clips_in_a_step
    accented = long_recordings.read_list(data / "speechocean/train.tsv")
    order = np.random.default_rng(0).permutation(len(accented))[: trained + size.scored_clips]
    general = long_recordings.read_list(data / "kathleen/train.tsv")[: size.scored_clips]
    # The steps take the list's first clips, and the rest are only scored.
    clips = write_list([accented[index] for index in order] + general, folder / "list.csv")
    unseen_accented = range(trained, len(order))
    unseen_general = range(len(order), len(order) + len(general))

    rows = []
    start = None
    for whole_window in (False, True):
        recipe = build_recipe(
            "whisper",
            data=(clips,),
            valid=(write_list(general[:1], folder / "valid.csv"),),
            start_from=Path(name),
            device="cpu",
            language="en",
            narrow=True,
            no_augment=True,
            whole_window=whole_window,
        )
        if start is None:
            start, _ = predictions(recipe, unseen_general)
        with recipe_stepper(recipe, "fp32", lr_factor=0.5, seed=0) as stepper:
            for step in np.arange(trained).reshape(size.steps, -1):
                stepper.step(*recipe.data.load(list(step[:, None]), seed=0, epoch=0))
        loss = torch.nn.functional.nll_loss(*predictions(recipe, unseen_accented))
        now, _ = predictions(recipe, unseen_general)
        divergence = (start.exp() * (start - now)).sum(-1).mean()
        title = f"{name}, {'whole window' if whole_window else 'sampled silence'}"
        rows.append(Row(title, f"accented loss {loss:.3f}; general divergence {divergence:.3f}"))
    return rows


def damage(data: Path) -> list[Row]:
    """Compare the two for each size of model."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, size in SIZES.items():
            rows += compare(name, size, data, Path(folder))
    return rows

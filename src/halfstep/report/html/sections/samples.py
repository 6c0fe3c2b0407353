"""The pictures and audio of one validation, and of two others to compare it with."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from halfstep.report.analysis.record import Record

_MEDIA_TYPES = {".png": "image/png", ".wav": "audio/wav"}
_MAIN_BUDGET_BYTES = 4 * 2**20
_OTHER_BUDGET_BYTES = 2**19


class SampleFolder(NamedTuple):
    """The folder with one validation's files."""

    step: int
    path: Path


class EmbeddedFile(NamedTuple):
    """A file whose content is inside the page."""

    path: Path
    data_url: str


@dataclass
class Samples:
    """One validation's pictures and audio."""

    folder: SampleFolder
    pictures: list[EmbeddedFile] = field(default_factory=list)
    sounds: list[EmbeddedFile] = field(default_factory=list)
    too_large: list[str] = field(default_factory=list)
    """The names of the files that did not fit."""


class SamplesView(NamedTuple):
    """The section "Samples"."""

    main: Samples
    others: list[Samples]


def sample_folders(run: Record) -> list[SampleFolder]:
    """List the run's sample folders by step, except that the best checkpoint's comes last.

    Steps that a rollback or a resume has undone are left out.
    """
    folders = []
    for path in run.folder.glob("samples/step-*"):
        digits = path.name.removeprefix("step-")
        if digits.isdecimal() and int(digits) <= run.metrics.step:
            folders.append(SampleFolder(int(digits), path))

    def order(folder: SampleFolder) -> tuple[bool, int]:
        is_best = run.best_steps == [folder.step]
        return is_best, folder.step

    return sorted(folders, key=order)


def view(run: Record) -> SamplesView | None:
    """Return the samples of the best or newest validation, with the first and the middle one."""
    folders = sample_folders(run)
    if not folders:
        return None
    main = _embed(folders.pop(), _MAIN_BUDGET_BYTES)
    if main is None:
        return None
    others = []
    if folders:
        first_and_middle = dict.fromkeys([folders[0], folders[len(folders) // 2]])
        others = [_embed(folder, _OTHER_BUDGET_BYTES) for folder in first_and_middle]
    return SamplesView(main=main, others=list(filter(None, others)))


def _embed(folder: SampleFolder, budget_bytes: int) -> Samples | None:
    """Read as many of the folder's pictures and sounds as fit. ``None`` if it has none."""
    samples = Samples(folder)
    paths = sorted(path for path in folder.path.glob("*") if path.suffix in _MEDIA_TYPES)
    for path in paths:
        try:
            if path.stat().st_size > budget_bytes:
                samples.too_large.append(path.name)
                continue
            content = path.read_bytes()
        except OSError:
            continue
        budget_bytes -= len(content)
        data_url = f"data:{_MEDIA_TYPES[path.suffix]};base64,{base64.b64encode(content).decode()}"
        if path.suffix == ".png":
            samples.pictures.append(EmbeddedFile(path, data_url))
        else:
            samples.sounds.append(EmbeddedFile(path, data_url))
    return samples if samples.pictures or samples.sounds or samples.too_large else None

"""Writes curves and samples to TensorBoard, if installed, and the samples to ``samples/``."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from halfstep.runtime.system.console import say
from halfstep.runtime.system.extras import install_command
from halfstep.runtime.system.files import write_atomically

if TYPE_CHECKING:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard.writer import SummaryWriter

_FLUSH_EVERY_SECONDS = 30


class Board:
    """A run's TensorBoard log and its folder of samples. Without a folder it writes nothing.

    A full disk must not stop a run, so errors in writing are dropped.
    """

    def __init__(self, folder: Path | None, resumed_at: int) -> None:
        self._folder = folder
        self._writer = None if folder is None else _open_writer(folder, resumed_at)

    def add_scalars(self, step: int, group: str, values: Mapping[str, float]) -> None:
        """Add a point to the curve ``group/name`` of each named value."""
        if self._writer is None:
            return
        with suppress(OSError):
            for name, value in values.items():
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def add_samples(self, step: int, files: Mapping[str, bytes]) -> None:
        """Save a validation's files by name, and show its PNG and WAV files in TensorBoard."""
        if self._folder is None:
            return
        samples = self._folder / "samples" / f"step-{step:08d}"
        file_writer = None if self._writer is None else self._writer.file_writer
        with suppress(OSError):
            for name, content in files.items():
                write_atomically(samples / name, content)
                if file_writer is not None and name.endswith((".png", ".wav")):
                    file_writer.add_summary(_media_summary(name, content), step)

    def close(self) -> None:
        """Flush and close the TensorBoard log."""
        if self._writer is not None:
            with suppress(OSError):
                self._writer.close()


def _open_writer(folder: Path, resumed_at: int) -> "SummaryWriter | None":
    """Open the TensorBoard log, and hide what an earlier start logged after ``resumed_at``."""
    try:
        from torch.utils.tensorboard.writer import SummaryWriter
    except ImportError:
        say(f"For TensorBoard curves, run: {install_command('tensorboard')}")
        return None
    try:
        return SummaryWriter(
            folder / "tensorboard", purge_step=resumed_at + 1, flush_secs=_FLUSH_EVERY_SECONDS
        )
    except OSError:
        return None


def _media_summary(name: str, content: bytes) -> "Summary":
    """Wrap an encoded PNG or WAV file as it is; ``SummaryWriter`` takes only decoded arrays."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    tag = Path(name).stem
    if name.endswith(".wav"):
        audio = Summary.Audio(encoded_audio_string=content, content_type="audio/wav")
        value = Summary.Value(tag=tag, audio=audio)
    else:
        value = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=content))
    return Summary(value=[value])

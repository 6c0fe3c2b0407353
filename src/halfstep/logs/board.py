"""A validation's files in ``samples``; pictures, audio and curves in TensorBoard if installed."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from halfstep.runtime.system.console import say
from halfstep.runtime.system.extras import install_command
from halfstep.runtime.system.files import write_atomically


class Board:
    """Writes nothing without a folder. A full disk must not stop a run, so errors are dropped."""

    def __init__(self, folder: Path | None, resumed_at: int) -> None:
        self._writer: Any = None
        self._folder = folder
        if folder is None:
            return
        try:
            from torch.utils.tensorboard.writer import SummaryWriter
        except ImportError:
            say(f"For TensorBoard curves, run: {install_command('tensorboard')}")
            return
        with suppress(OSError):
            self._writer = SummaryWriter(
                folder / "tensorboard", purge_step=resumed_at + 1, flush_secs=30
            )

    def add(self, step: int, group: str, values: Mapping[str, float]) -> None:
        with suppress(OSError):
            for name, value in values.items() if self._writer else ():
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def show(self, step: int, files: Mapping[str, bytes]) -> None:
        with suppress(OSError):
            for name, content in files.items() if self._folder else ():
                assert self._folder is not None
                write_atomically(self._folder / "samples" / f"step-{step:08d}" / name, content)
                if self._writer and name.endswith((".png", ".wav")):
                    self._writer.file_writer.add_summary(_summary(name, content), step)

    def close(self) -> None:
        with suppress(OSError):
            if self._writer:
                self._writer.close()


def _summary(name: str, content: bytes) -> Any:
    from tensorboard.compat.proto.summary_pb2 import Summary

    if name.endswith(".wav"):
        part = {"audio": Summary.Audio(encoded_audio_string=content, content_type="audio/wav")}
    else:
        part = {"image": Summary.Image(encoded_image_string=content)}
    return Summary(value=[Summary.Value(tag=Path(name).stem, **part)])

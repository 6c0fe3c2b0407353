"""Noticing that a recipe's run folder has been moved or removed while the run goes on.

All files are written by path. So the run would start a folder that nothing can open, or write into
another run's.
"""

from pathlib import Path

from halfstep.runtime.errors import FolderGone


class FolderWatch:
    """Watches a file of the run's that is written before the first step."""

    def __init__(self, run_dir: Path) -> None:
        self._config = run_dir / "config.json"
        self._was_there = self._config.exists()  # another host may not see it

    def check(self) -> None:
        """Raise if the file has gone."""
        if not self._was_there:
            return
        try:
            self._config.stat()
        except FileNotFoundError:
            raise FolderGone(
                f"{self._config} has gone, so the run stops and writes no more. If its folder was "
                "moved, give the new one as --out, to resume from the last checkpoint."
            ) from None
        except OSError:  # as on a network disk that does not answer for a moment
            return

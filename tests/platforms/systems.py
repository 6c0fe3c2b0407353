"""Stand-ins for what Windows and macOS do differently."""

import errno
import os
import sys
from pathlib import Path


class _Sys:
    def __init__(self, platform):
        self.platform = platform

    def __getattr__(self, name):
        return getattr(sys, name)


def pretend(monkeypatch, platform, *modules):
    """For these modules alone, since the standard library and PyTorch would believe it too."""
    for module in modules:
        monkeypatch.setattr(module, "sys", _Sys(platform))


def hold_open(monkeypatch, is_open):
    """As Windows does, refuse to move or delete a path while ``is_open(path)``."""

    def refusing(operation):
        def guarded(*paths, **options):
            if any(is_open(Path(path)) for path in paths):
                raise PermissionError(errno.EACCES, "Access is denied")
            return operation(*paths, **options)

        return guarded

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))

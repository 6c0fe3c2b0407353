"""Stand-ins for what Windows and macOS do differently."""

import errno
import os
import sys
from pathlib import Path


class _SysOfPlatform:
    """The module ``sys``, with another ``platform``."""

    def __init__(self, platform):
        self.platform = platform

    def __getattr__(self, name):
        return getattr(sys, name)


def pretend(monkeypatch, platform, *modules):
    """Make these modules, and no others, see ``platform`` in ``sys.platform``.

    Setting it for all would mislead the standard library and PyTorch too.
    """
    for module in modules:
        monkeypatch.setattr(module, "sys", _SysOfPlatform(platform))


def hold_open(monkeypatch, is_open):
    """Refuse to move or delete a path while ``is_open(path)``, as Windows does."""

    def refusing(operation):
        def guarded(*paths, **options):
            if any(is_open(Path(path)) for path in paths):
                raise PermissionError(errno.EACCES, "Access is denied")
            return operation(*paths, **options)

        return guarded

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))

"""The scripts and benchmarks use private modules, and most are too slow to be run by a test."""

import ast
import importlib
import pkgutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def imports_from_halfstep(path):
    """Yield the module and the name of each, without running the file."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("halfstep"):
            for alias in node.names:
                yield node.module, alias.name


def exists(module_name, name):
    module = importlib.import_module(module_name)
    submodules = pkgutil.iter_modules(getattr(module, "__path__", []))
    return hasattr(module, name) or name in [submodule.name for submodule in submodules]


@pytest.mark.slow
def test_all_that_scripts_and_benchmarks_import_from_halfstep_exists():
    paths = [*(ROOT / "scripts").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    imports = [(path.name, *names) for path in paths for names in imports_from_halfstep(path)]
    assert imports
    missing = [(file, module, name) for file, module, name in imports if not exists(module, name)]
    assert not missing

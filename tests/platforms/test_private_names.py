"""Only the package runtime/torch_compat uses PyTorch's private names."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import halfstep
from halfstep.runtime import torch_compat

PYTORCH_MODULES = {"torch", "nn", "F", "dist", "aten"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_attributes_of_pytorch_objects():
    x = torch.ones(1, requires_grad=True)
    objects = [x, x.exp().grad_fn, nn.GRU(1, 1), torch.ops.aten.mm.default, torch.library.Library]
    objects.append(torch.distributed.ProcessGroup if torch.distributed.is_available() else None)
    names = {name for value in objects for name in dir(value) if is_private(name)}
    return names | {"_workers", "_shutdown_workers"}  # of a DataLoader's iterator


PRIVATE_ATTRIBUTES = private_attributes_of_pytorch_objects()


def names_defined_in(tree):
    """Return the names of the file's own functions and of the attributes that it sets on self."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name):
                names.add(name)
            case ast.Attribute(value=ast.Name("self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def is_private_path(dotted_name):
    root, *parts = dotted_name.partition("(")[0].split(".")  # up to any call
    return root in PYTORCH_MODULES and any(is_private(part) or part == "elastic" for part in parts)


def private_uses(source):
    """Yield each import, attribute or ``getattr`` in the source that is private to PyTorch."""
    tree = ast.parse(source)
    foreign_attributes = PRIVATE_ATTRIBUTES - names_defined_in(tree)
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                paths = [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases):
                paths = [f"{module}.{alias.name}" for alias in aliases]
            case ast.Attribute():
                paths = [ast.unparse(node)]
            case ast.Call(
                func=ast.Name("getattr" | "hasattr"), args=[owner, ast.Constant(name), *_]
            ):
                paths = [f"{ast.unparse(owner)}.{name}"]
            case _:
                paths = []
        for path in paths:
            if is_private_path(path) or path.rpartition(".")[2] in foreign_attributes:
                yield f"line {node.lineno}: {path}"


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "import torch.distributed.elastic.multiprocessing",
        "torch._foreach_mul_(tensors, 2)",
        "aten._softmax_backward_data",
        "hasattr(torch.ops.mkldnn, '_linear_pointwise')",
        "module._buffers[name]",
        "self.rnn._flat_weights",
        "getattr(x, '_version')",
    ],
)
def test_the_search_finds(source):
    assert list(private_uses(source))


@pytest.mark.slow
def test_no_other_file_uses_a_private_name():
    package = Path(halfstep.__file__).parent
    uses = [
        f"{path.relative_to(package)}, {use}"
        for path in sorted(package.rglob("*.py"))
        if path.parent != Path(torch_compat.__file__).parent
        for use in private_uses(path.read_text(encoding="utf-8"))
    ]
    assert not uses, "Put these behind a function in torch_compat:\n" + "\n".join(uses)

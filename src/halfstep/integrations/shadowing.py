"""Replacing one object's attributes for a while, and leaving its class alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def shadowed(target: object, **replacements: Any) -> Iterator[None]:
    """Give the object these attributes inside the block, in front of any methods of that name."""
    attributes = vars(target)
    previous = {name: attributes[name] for name in replacements if name in attributes}
    attributes.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            attributes.pop(name, None)
        attributes.update(previous)

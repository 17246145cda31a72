"""Registers the built-in operators."""

import functools
import importlib
import pkgutil

from tensorscope.onnx import ops


@functools.cache
def load_operators() -> None:
    """Import every family, whose functions register themselves."""
    for family in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{family.name}")

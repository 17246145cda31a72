"""Finds the imports and functions that the file needs, and so the names that are taken."""

from tensorscope.codegen.function_source import preamble
from tensorscope.codegen.lines import IMPORTS
from tensorscope.onnx.convert.conversion import Conversion
from tensorscope.onnx.lowering.printer import free_names

_LOADING = {
    "Path": "from pathlib import Path",
    "load_model": "from safetensors.torch import load_model",
}


def collect_preamble(conversion: Conversion) -> None:
    """It has every import that a later pass may need. The formatter drops the unused ones."""
    names = free_names(conversion.program) | {*IMPORTS, *_LOADING, "Model"}
    above = conversion.preamble = preamble(names, conversion.program.functions)
    above.imports |= _LOADING
    conversion.reserved = names | {*above.imports, *above.definitions}

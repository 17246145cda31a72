"""The commands that take two models."""

import re
from collections.abc import Callable
from typing import Any

from tensorscope.api import bisection, comparison
from tensorscope.errors import UsageError
from tensorscope.jupyter.cell import Cell
from tensorscope.jupyter.commands import model_named
from tensorscope.jupyter.options import CommandLine, split_words
from tensorscope.jupyter.registry import command


@command("compare REFERENCE CANDIDATE ARGUMENTS")
def compare(line: CommandLine, cell: Cell) -> Any:
    """Find where two models diverge. Name each as for `load`: compare net net.onnx x, mask=m."""
    return _call(comparison.compare, line, cell)


@command("bisect REFERENCE CANDIDATE ARGUMENTS")
def bisect(line: CommandLine, cell: Cell) -> Any:
    """Find the fewest modules to leave in float or uncompiled: bisect net int8 x, target=0.02."""
    return _call(bisection.bisect, line, cell)


def _call(function: Callable[..., Any], line: CommandLine, cell: Cell) -> Any:
    """The function's own keywords may also be written as flags. All others go to the models."""
    rest, own = line.words[0], list(function.__kwdefaults__ or ())
    words = split_words(rest)[:2]
    if len(words) < 2:
        example = f"%tensorscope {function.__name__} model other x"
        raise UsageError(f"Name two models and their inputs: {example}")
    for word in words:
        rest = rest.partition(word)[2]
    reference, candidate = (model_named(word, cell) for word in words)

    def call(*args: Any, **keywords: Any) -> Any:
        options = {name: keywords.pop(name) for name in own if name in keywords}
        if keywords:
            options["kwargs"] = {**options.get("kwargs", {}), **keywords}
        return function(reference, candidate, *args, **options)

    arguments = re.sub(rf"[\s,]*--({'|'.join(own)})[\s=]+", r", \1=", rest)
    return cell.call(call, arguments.lstrip(", "))

"""The command that compares two models or two traces."""

import re
from typing import Any

from tensorscope.api import comparison
from tensorscope.errors import UsageError
from tensorscope.jupyter.cell import Cell
from tensorscope.jupyter.commands import model_named
from tensorscope.jupyter.options import CommandLine, split_words
from tensorscope.jupyter.registry import command

_OPTIONS = ("kwargs", "mapping", "rtol", "atol", "gradients")
_FLAG = re.compile(rf"[\s,]*--({'|'.join(_OPTIONS)})[\s=]+")


@command("compare REFERENCE CANDIDATE ARGUMENTS")
def compare(line: CommandLine, cell: Cell) -> comparison.Comparison:
    """Find where two models diverge. Name each as for `load`: compare net net.onnx x, mask=m."""
    rest = line.words[0]
    words = split_words(rest)[:2]
    if len(words) < 2:
        raise UsageError("Name two models and their inputs: %tensorscope compare model m.onnx x")
    for word in words:
        rest = rest.partition(word)[2]
    reference, candidate = (model_named(word, cell) for word in words)

    def compare(*args: Any, **keywords: Any) -> comparison.Comparison:
        options = {name: keywords.pop(name) for name in _OPTIONS if name in keywords}
        if keywords:
            options["kwargs"] = {**options.get("kwargs", {}), **keywords}
        return comparison.compare(reference, candidate, *args, **options)

    return cell.call(compare, _FLAG.sub(r", \1=", rest).lstrip(", "))

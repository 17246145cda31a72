"""Turns whatever a PyTorch model returns into labelled tensors that can be compared."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorscope.torch_compat.nesting import mapped, tensors_in


class OutputTensors(NamedTuple):
    """A model's output.

    Attributes:
        tensors: By label, the main ones first. Arrays, numbers and strings are tensors here too.
        in_objects: The labels of those in an object beside the main ones, such as a KV cache.
        texts: The strings, by label.
    """

    tensors: dict[str, torch.Tensor]
    in_objects: set[str]
    texts: dict[str, str]


def main_outputs(output: Any) -> dict[str, torch.Tensor]:
    """As for a hook, the tensors in objects count only if there are no others."""
    return dict(tensors_in(output, objects=False)) or dict(tensors_in(output))


def output_tensors(output: Any) -> OutputTensors:
    strings: dict[int, str] = {}

    def as_tensor(leaf: Any) -> Any:
        if (text := _text_of(leaf)) is not None:
            tensor = torch.tensor([*text.encode(errors="surrogatepass")], dtype=torch.uint8)
            strings[id(tensor)] = text
            return tensor
        # A Python float most likely came from float32, and is no more exact than that.
        is_single = type(leaf) is float and not _is_beyond_float32(leaf)
        array = np.array(leaf, dtype=np.float32 if is_single else None)
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else leaf

    if type(output) in (tuple, list):
        output = [*map(_with_scores_stacked, output)]
    leaves = (np.ndarray, np.generic, float, int, complex, str, bytes, set, frozenset)
    output = mapped(output, leaves, as_tensor, objects=False)
    main = main_outputs(output)
    tensors = main | dict(tensors_in(output))
    texts = {label: strings[id(x)] for label, x in main.items() if id(x) in strings}
    return OutputTensors(tensors, tensors.keys() - main.keys(), texts)


def _with_scores_stacked(rows: Any) -> Any:
    """A ZipMap's result, a dict from class to score for each sample, as a file's side has it."""
    if type(rows) is not list or not rows or not all(type(row) is dict for row in rows):
        return rows
    labels = rows[0].keys()
    if any(row.keys() != labels for row in rows) or {*map(type, labels)} != {int}:
        return rows
    scores = [row[label] for row in rows for label in sorted(labels)]
    if not all(isinstance(x, torch.Tensor) and not x.ndim for x in scores):
        return rows
    return torch.stack(scores).reshape(len(rows), -1)


def _text_of(leaf: object) -> str | None:
    """For what holds no numbers in an order, and so can only be equal or not."""
    if isinstance(leaf, str):
        return leaf
    if isinstance(leaf, bytes):
        return repr(leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "US":
        return repr(leaf.tolist())
    if isinstance(leaf, set | frozenset) and all(isinstance(x, str | int) for x in leaf):
        return f"{{{', '.join(sorted(map(repr, leaf)))}}}"
    return None


def _is_beyond_float32(number: float) -> bool:
    limits = torch.finfo(torch.float32)
    return 0 < abs(number) < limits.tiny or limits.max < abs(number) < math.inf

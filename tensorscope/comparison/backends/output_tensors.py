"""Turns whatever a PyTorch model returns into labelled tensors that can be compared."""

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
        if isinstance(leaf, str):
            tensor = torch.tensor([*leaf.encode(errors="surrogatepass")], dtype=torch.uint8)
            strings[id(tensor)] = leaf
            return tensor
        array = np.array(leaf, dtype=np.float32 if type(leaf) is float else None)
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else leaf

    leaves = (np.ndarray, np.generic, float, int, complex, str)
    output = mapped(output, leaves, as_tensor, objects=False)
    main = main_outputs(output)
    tensors = main | dict(tensors_in(output))
    texts = {label: strings[id(x)] for label, x in main.items() if id(x) in strings}
    return OutputTensors(tensors, tensors.keys() - main.keys(), texts)

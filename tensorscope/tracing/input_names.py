"""Names the tensors that an argument holds, as its user would reach them."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from tensorscope.torch_compat.nesting import tensors_in

_STORED_ATTRIBUTE = re.compile(r"(?:\._\w+)+\['(\w+)'\]$")
_STORED_ITEM = re.compile(r"(?:\._\w+)+(?=\[['(])")


def named_inputs(argument: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor with its path. torch_geometric's `data._store._mapping['x']` is `data.x`."""
    for path, tensor in tensors_in(argument, name, thorough=True):
        yield _STORED_ITEM.sub("", _STORED_ATTRIBUTE.sub(r".\1", path)), tensor

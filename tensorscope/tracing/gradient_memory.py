"""The memory of a `backward` step, which has no outputs: the gradients that it leaves behind."""

from typing import Any

import torch

from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.torch_compat.wrappers import inner_tensors
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.nodes import autograd_graph, is_leaf_node


def lacking_gradients(outputs: Any, names: Names) -> list[torch.Tensor]:
    """The leaves that have none before a backward pass. Adding to one takes no new memory."""
    with no_torch_function():
        nodes = autograd_graph([x for x in main_tensors(outputs) if x.requires_grad])
        leaves = [node.variable for node in nodes if is_leaf_node(node)]
        leaves += (x for _, x in names.parameters())  # a reentrant checkpoint hides its own
        return list({id(x): x for x in leaves if x.is_leaf and x.grad is None}.values())


def gradient_bytes(leaves: list[torch.Tensor]) -> int:
    with no_torch_function():
        return sum(_bytes(x.grad) for x in leaves if x.grad is not None)


def _bytes(tensor: torch.Tensor) -> int:
    inner = inner_tensors(tensor)
    return tensor.nbytes if inner is None else sum(map(_bytes, inner))

"""The memory of a `backward` step, which has no outputs: the gradients that it leaves behind."""

from typing import Any

import torch

from tensorscope.record.steps import Step
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.torch_compat.wrappers import inner_tensors
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.nodes import autograd_graph
from tensorscope.tracing.sites import Invoker


def counting_gradients(
    step: Step, names: Names, invoke: Invoker, func: Any, args: Any, kwargs: Any
) -> Any:
    """Run a backward pass. A gradient that is added to in place takes no new memory."""
    with no_torch_function():
        nodes = autograd_graph([x for x in main_tensors(args[:1]) if x.requires_grad])
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        leaves += (x for _, x in names.parameters())  # a reentrant checkpoint hides its own
        without = {id(x): x for x in leaves if x.is_leaf and x.grad is None}
    result = invoke(func, args, kwargs)
    with no_torch_function():
        step.memory = sum(_bytes(x.grad) for x in without.values() if x.grad is not None)
    return result


def _bytes(tensor: torch.Tensor) -> int:
    inner = inner_tensors(tensor)
    return tensor.nbytes if inner is None else sum(map(_bytes, inner))

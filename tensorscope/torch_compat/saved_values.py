"""What has become of the tensors that an autograd node saved. Only private attributes tell."""

from typing import Any, NamedTuple

import torch

# In the errors of a backward pass that meets such a tensor.
FREED, OVERWRITTEN = "through the graph a second time", "modified by an inplace operation"

_RAW = "_raw_saved_"


class Staleness(NamedTuple):
    """Why a node's backward cannot run, if it cannot."""

    is_freed: bool
    overwritten: list[torch.Tensor]  # of tensors that were saved as one list, all


def staleness(node: Any) -> Staleness:
    """It unpacks nothing that has a hook, which under checkpointing would run the forward again."""
    is_freed, overwritten = False, []
    for name in (x for x in dir(type(node)) if x.startswith(_RAW)):
        slots: list[Any] = []
        try:
            held = getattr(node, name)
            slots = [x for x in (held if isinstance(held, tuple) else [held]) if x is not None]
            if all(x.unpack_hook is None for x in slots):
                is_custom = isinstance(node, torch.autograd.function.FunctionCtx)
                getattr(node, "saved_tensors" if is_custom else name.removeprefix("_raw"))
        except RuntimeError as error:
            is_freed |= FREED in str(error)
            if OVERWRITTEN in str(error):
                overwritten += [x.data for x in slots if isinstance(x.data, torch.Tensor)]
    return Staleness(is_freed, overwritten)

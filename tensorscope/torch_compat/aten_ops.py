"""Shows the aten ops that do the work of a call, in its backward pass too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensorscope.torch_compat.internals import is_higher_order, no_torch_function

# Takes the op without its overload, its arguments and its result.
Report = Callable[[Any, Sequence[Any], Mapping[str, Any], Any], None]

# It ends a run of TorchScript's oneDNN kernels, which do not pass the dispatcher themselves.
LEAVES_ONEDNN = "_to_dense"
OPERATORS_FILE = torch._ops.__file__  # a call of a custom op goes through it
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def qualified_name(op: Any) -> str:
    """As in "aten::mm"."""
    return f"{op.namespace}::{op.name()}" if is_higher_order(op) else str(op._qualified_op_name)


class AtenOps(TorchDispatchMode):
    """Reports each op that has a kernel of its own, once it has run."""

    supports_higher_order_operators = True

    def __init__(self, report: Report) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._report = report

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Hiding from it would import it, which takes seconds. Compiled code runs eagerly here."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_torch_function():  # a tracer would take what C++ calls for steps
            if is_higher_order(func):
                result = func(*args, **kwargs)
                self._report(func, args, kwargs, result)
                return result
            if any(kind not in _PLAIN for kind in types):
                return NotImplemented  # the subclass goes first, and its ops come here
            # Autograd takes composites apart, so in inference mode they arrive whole.
            if _is_composite(func) and not any(getattr(x, "is_nested", False) for x in args):
                with self:
                    return func._op_dk(
                        torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs
                    )
            result = func(*args, **kwargs)
            self._report(func.overloadpacket, args, kwargs, result)
            return result


def _is_composite(func: Any) -> bool:
    name, key = func.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )

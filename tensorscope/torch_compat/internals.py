"""Every private torch API that Tensorscope uses, each with its reason."""

import sys
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

# Reading a shape is itself a torch function. Neither the tracer nor a subclass should see ours.
no_torch_function: Any = torch._C.DisableTorchFunction

# Autograd numbers its nodes as it makes them, which ties each to the op that was running.
next_autograd_number = torch._C._autograd._get_sequence_nr

# The frame in a traceback that has a module call's `self`, `args` and `kwargs` as they were given.
MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__

_Key: Any = torch._C.DispatchKey
_OBSERVING_KEYS = torch._C.DispatchKeySet(_Key.Python)
for _key in (_Key.PythonTLSSnapshot, _Key.AutocastCPU, _Key.AutocastCUDA):
    _OBSERVING_KEYS = _OBSERVING_KEYS | torch._C.DispatchKeySet(_key)


def unobserved() -> AbstractContextManager[None]:
    """Hide our arithmetic from autocast and from dispatch modes such as a FLOP counter."""
    guard: AbstractContextManager[None] = torch._C._ExcludeDispatchKeyGuard(_OBSERVING_KEYS)
    return guard


def storage_key(tensor: torch.Tensor) -> int:
    """The same number for all views of one storage, while it lives. Unlike `data_ptr`, it
    survives a resize and tells meta tensors apart."""
    try:
        key: int = torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    except RuntimeError:  # sparse and vmapped tensors have no storage
        return id(tensor)
    return key


def version(tensor: torch.Tensor) -> int:
    """A count that rises with each in-place write. Inference tensors keep none."""
    try:
        with no_torch_function():
            return tensor._version
    except RuntimeError:
        return 0


def set_version(tensor: torch.Tensor, count: int) -> None:
    """After a write has been undone, a pending backward has no reason to refuse the tensor."""
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def autograd_number(node: Any) -> int:
    """The counterpart of `next_autograd_number`."""
    return int(node._sequence_nr())


def saved_for_backward(node: Any) -> list[torch.Tensor]:
    """What an autograd node holds. The public attributes unpack, which under checkpointing would
    run the forward again."""
    slots: list[Any] = []
    for name in dir(type(node)):
        if name.startswith("_raw_saved_"):
            with suppress(RuntimeError):  # a backward pass has freed them
                held = getattr(node, name)
                slots += held if isinstance(held, tuple) else [held]
    return [x.data for x in slots if x is not None and isinstance(x.data, torch.Tensor)]


def written_arguments(func: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that an aten or custom op declares as written."""
    arguments = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else ()
    return tuple(
        (i, x.name) for i, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write
    )


def is_cond(func: Any) -> bool:
    """The higher-order op behind `torch.cond`, which is not `torch.linalg.cond`."""
    return isinstance(func, torch._ops.HigherOrderOperator) and func.name() == "cond"


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """An in-place write to a view moves its gradient onto the tensor that it views."""
    return tensor._base


def norms(tensors: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    """The length of each, in a few kernels for all of them. Torch offers only their total."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def own_children(module: torch.nn.Module) -> MutableMapping[str, torch.nn.Module | None]:
    """This and the next two are several times faster than `named_children` and its kin."""
    return module._modules


def own_parameters(module: torch.nn.Module) -> MutableMapping[str, torch.nn.Parameter | None]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> MutableMapping[str, torch.Tensor | None]:
    return module._buffers


def is_compiled(target: object) -> bool:
    """Whether `torch.compile` wraps this function or module. Asking dynamo would import it."""
    members = getattr(target, "__dict__", {})
    return (
        "_torchdynamo_orig_callable" in members
        or "dynamo_ctx" in members
        or members.get("_compiled_call_impl") is not None
    )


def has_compiler() -> bool:
    """Whether dynamo is loaded. Until it is, nothing is compiled, and loading it takes seconds."""
    return "torch._dynamo" in sys.modules


def saved_tensor_hooks() -> Any:
    """The pack and unpack pair in force, as under checkpointing, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def function_modes() -> list[TorchFunctionMode]:
    """This thread's stack of function modes, outermost first."""
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: Iterable[TorchFunctionMode]) -> None:
    """Replace the stack. A mode's own `__exit__` can only pop whichever is on top."""
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def dispatch_modes() -> list[TorchDispatchMode]:
    """Like the function modes, these belong to a thread."""
    return list(_python_dispatch._get_current_dispatch_mode_stack())


def set_dispatch_modes(modes: Iterable[TorchDispatchMode]) -> None:
    for mode in reversed(dispatch_modes()):
        _python_dispatch._pop_mode(getattr(mode, "_mode_key", None))
    for mode in modes:
        _python_dispatch._push_mode(mode)


def is_distributed(kind: type) -> bool:
    """DTensor, or the pending result of a collective. Importing them to ask takes a second."""
    return kind.__module__.startswith("torch.distributed")


def local_part(tensor: Any) -> torch.Tensor:
    """This process's elements. `to_local` would add an autograd node, and arithmetic on a DTensor
    might start a collective. A pending one is waited for: every rank has started it."""
    if is_distributed(type(tensor)):
        tensor = getattr(tensor, "_local_tensor", tensor)
        if hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()
    part: torch.Tensor = tensor
    return part


def clones_its_output(ddp: Any) -> bool:
    """Whether DDP's next forward ends with those steps, which a replay then has to show too."""
    if ddp.static_graph:
        return not ddp._static_graph_delay_allreduce_enqueued
    return bool(ddp.find_unused_parameters)


class StopCollectives(TorchDispatchMode):
    """Only the dispatcher sees every collective, whether Python or C++ starts it."""

    supports_higher_order_operators = True

    def __init__(self, stop: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stop = stop

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace or func.namespace in ("_dtensor", "symm_mem"):
            self._stop(func.name().partition("::")[2].strip("_"))
        if any(kind.__name__ == "DTensor" for kind in types):
            self._stop("DTensor")
        return func(*args, **(kwargs or {}))


class SurfaceAtenOps(TorchDispatchMode):
    """TorchScript bypasses function modes. Calling each aten op from Python shows it to them."""

    error: BaseException | None = None  # the interpreter makes any a RuntimeError with no message

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func is torch.ops.aten.detach.default:  # autograd's own, as it saves an output
                with no_torch_function():
                    return func(*args)
            return func(*args, **(kwargs or {}))
        except BaseException as error:
            self.error = error
            raise

"""Every private torch API that Tensorscope uses, each with its reason."""

import functools
import importlib
import itertools
import operator
import sys
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

from tensorscope.torch_compat.undo import UndoStack

# Reading a shape is itself a torch function. Neither the tracer nor a subclass should see ours.
no_torch_function: Any = torch._C.DisableTorchFunction

# Autograd numbers its nodes as it makes them, which ties each to the op that was running.
next_autograd_number = torch._C._autograd._get_sequence_nr

# The getter behind `version`, which a function mode sees like any other.
VERSION_GETTER = "_version"
ALL_TRUE = "_is_all_true"  # the op with which a distribution validates its arguments

# What every module has in its `__dict__`: its parameters, buffers, children and hooks.
MODULE_MEMBERS = frozenset(vars(torch.nn.Module()))
MODULE_HOOKS = tuple(name for name in MODULE_MEMBERS if "_hooks" in name)

# The code beneath each `forward`, two frames inside `Module.__call__`'s caller.
CALLS_FORWARD = torch.nn.Module._call_impl.__code__

_Key: Any = torch._C.DispatchKey
_OBSERVING_KEYS = torch._C.DispatchKeySet(_Key.Python)
for _key in (_Key.PythonTLSSnapshot, _Key.AutocastCPU, _Key.AutocastCUDA, _Key.AutocastMPS):
    _OBSERVING_KEYS = _OBSERVING_KEYS | torch._C.DispatchKeySet(_key)


# Hides our arithmetic from autocast and from dispatch modes such as a FLOP counter.
unobserved: Callable[[], AbstractContextManager[None]] = functools.partial(
    torch._C._ExcludeDispatchKeyGuard, _OBSERVING_KEYS
)


def is_wrapper_tensor(tensor: torch.Tensor) -> bool:
    """Whether its class runs its ops in Python, as DTensor and jagged tensors do."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def unobserved_for(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """`unobserved`, unless this tensor needs the same dispatch to Python, as a jagged one does."""
    return nullcontext() if is_wrapper_tensor(tensor) else unobserved()


# Inside it no op is differentiated. Unlike `no_grad`, it has no Python for an interrupt to land in.
no_autograd: Any = torch._C._AutoDispatchBelowADInplaceOrView

# A module's parameters, children and buffers, in one call.
own_members = operator.attrgetter("_parameters", "_modules", "_buffers")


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


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """`version` of each, several times faster."""
    try:
        with no_torch_function():
            return [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(version, tensors))


def set_version(tensor: torch.Tensor, count: int) -> None:
    """After a write has been undone, a pending backward has no reason to refuse the tensor."""
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def node_of(tensor: torch.Tensor) -> Any:
    """Its `grad_fn`, or None. Asking raises for a view that autograd has given up on, such as a
    custom function's, once the base has been written to."""
    try:
        with no_torch_function():
            return tensor.grad_fn
    except RuntimeError:
        return None


def autograd_number(node: Any) -> int:
    """The counterpart of `next_autograd_number`."""
    return int(node._sequence_nr())


def saved_for_backward(node: Any) -> list[torch.Tensor]:
    """The tensors that an autograd node holds."""
    return [x.data for x in saved_slots(node) if isinstance(x.data, torch.Tensor)]


def saved_slots(node: Any) -> list[Any]:
    """The public attributes unpack, which under checkpointing would run the forward again."""
    slots: list[Any] = []
    for name in dir(type(node)):
        if name.startswith("_raw_saved_"):
            with suppress(RuntimeError):  # a backward pass has freed them
                held = getattr(node, name)
                slots += held if isinstance(held, tuple) else [held]
    return [x for x in slots if x is not None]


def written_arguments(func: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that an aten or custom op declares as written."""
    arguments = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else ()
    return tuple(
        (i, x.name) for i, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write
    )


def is_higher_order(func: Any) -> bool:
    """Whether it is an op that takes code. `torch.cond` is one, and `torch.linalg.cond` is not."""
    return isinstance(func, torch._ops.HigherOrderOperator)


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


def forward_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    """Those that run before its `forward`, and those that run after it."""
    return [module._forward_pre_hooks, module._forward_hooks]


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


def is_in_backward() -> bool:
    """Whether autograd has called the code that is running on this thread."""
    return torch._C._current_graph_task_id() != -1


def is_replica(module: torch.nn.Module) -> bool:
    """Whether it is a copy that `nn.DataParallel` has made for one call."""
    return bool(vars(module).get("_is_replica"))


def saved_tensor_hooks() -> Any:
    """The pack and unpack pair in force, as under checkpointing, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def function_modes() -> list[TorchFunctionMode]:
    """This thread's stack of function modes, outermost first."""
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    """Replace the stack. A mode's own `__exit__` can only pop whichever is on top."""
    present = function_modes()
    kept = _common_length(present, modes)
    for _ in present[kept:]:
        torch._C._pop_torch_function_stack()
    for mode in modes[kept:]:
        torch._C._push_on_torch_function_stack(mode)


def dispatch_modes() -> list[TorchDispatchMode]:
    """Like the function modes, these belong to a thread."""
    return list(_python_dispatch._get_current_dispatch_mode_stack())


def set_dispatch_modes(modes: Sequence[TorchDispatchMode]) -> None:
    present = dispatch_modes()
    kept = _common_length(present, modes)
    for mode in reversed(present[kept:]):
        _python_dispatch._pop_mode(getattr(mode, "_mode_key", None))
    for mode in modes[kept:]:
        _python_dispatch._push_mode(mode)


def push_dispatch_mode(mode: TorchDispatchMode, undo: UndoStack) -> None:
    present = dispatch_modes()
    undo.callback(set_dispatch_modes, present)
    set_dispatch_modes([*present, mode])


def _common_length(ours: Sequence[object], theirs: Sequence[object]) -> int:
    return len(list(itertools.takewhile(bool, map(operator.is_, ours, theirs))))


def enter_inference_mode(enabled: bool, undo: UndoStack) -> None:
    """Torch's guard acts as soon as it is made, so the stack gets the place for it first."""
    guards: list[Any] = []
    undo.callback(lambda: [guard.__exit__(None, None, None) for guard in guards])
    guards.append(torch._C._InferenceMode(enabled))
    guards[0].__enter__()


def eval_frame() -> ModuleType:
    """Where dynamo keeps its stance. `set_stance` gives the old one back only once it is too late
    to be sure of restoring it."""
    return importlib.import_module("torch._dynamo.eval_frame")


def remove_registration_hook(hook: object) -> None:
    """An interrupt can lose the handle that `register_module_parameter_registration_hook` gives."""
    hooks = torch.nn.modules.module._global_parameter_registration_hooks
    for key in [key for key, known in hooks.items() if known == hook]:
        del hooks[key]


def remove_optimizer_hooks(*hooks: Callable[..., Any]) -> None:
    """Global step hooks, by function: an interrupt can come between registering and the handle."""
    for registry in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks):
        for key in [key for key, hook in registry.items() if hook in hooks]:
            del registry[key]


def next_hook_id() -> int:
    """Torch numbers hooks as they are registered, and keeps each under its number."""
    return RemovableHandle.next_id


def tensor_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    found = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [hooks for hooks in found if hooks is not None]


def node_hooks(node: Any) -> list[dict[int, Any]]:
    """Those written in Python. A node has one dict for each kind, which only a handle gives."""
    found = []
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            found.append(handle.hooks_dict_ref())
    return found


def module_call_in(frame: FrameType) -> tuple[torch.nn.Module | None, Any, Any] | None:
    """For a frame of `Module.__call__`: the module and its arguments as they were given, or three
    times None if the frame has been cleared."""
    if frame.f_code is not torch.nn.Module._wrapped_call_impl.__code__:
        return None
    variables = frame.f_locals
    return variables.get("self"), variables.get("args"), variables.get("kwargs")


def script_attribute_names(module: torch.jit.ScriptModule) -> list[str]:
    """What a scripted module keeps in C++, besides its children, parameters and buffers."""
    members = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
    taken = {*module._modules.keys(), *module._parameters.keys(), *module._buffers.keys()}
    return [name for name, _ in members["named_attributes"] if name not in taken]


def flattened(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The elements of tensors of one dtype and device in a row, with no Python call for each."""
    flat: torch.Tensor = torch._C._nn.flatten_dense_tensors(tensors)
    return flat


def operator_path(op: Any) -> str | None:
    """How an aten or custom op is written in code, as `torch.ops.aten.add.Tensor`."""
    namespace = getattr(op, "__module__", None) or ""
    if not namespace.startswith("torch._ops."):
        return None
    return f"torch.ops.{namespace.removeprefix('torch._ops.')}.{op.__name__}"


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
            return func(*_with_tensors_for_numbers(func, args), **(kwargs or {}))
        except BaseException as error:
            self.error = error
            raise


def _with_tensors_for_numbers(func: Any, args: Sequence[Any]) -> Sequence[Any]:
    """A traced graph has its numbers as tensors, which reach a dispatch mode as numbers again.
    Only arithmetic takes them back in that form."""
    if torch._C._should_allow_numbers_as_tensors(func._opname):
        return args
    tensors, result = [x for x in args if isinstance(x, torch.Tensor)], list(args)
    for index, (formal, number) in enumerate(zip(func._schema.arguments, args, strict=False)):
        if isinstance(number, int | float) and str(formal.type) in ("Tensor", "Optional[Tensor]"):
            with no_torch_function():
                dtype = torch.float64 if isinstance(number, float) else None
                tensor = torch.tensor(number, dtype=dtype, device="cpu")
                if tensors:  # a number widens the result less than a tensor does
                    dtype = torch.result_type(tensors[-1], number)
                    is_wider = torch.result_type(tensors[-1], tensor) != dtype
                    tensor = tensor.to(dtype) if is_wider else tensor
            result[index] = tensor
    return result

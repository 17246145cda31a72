"""Devices and dtypes: reading them as people type them, and moving models and inputs there."""

import copy
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from tensorscope.errors import LoadError
from tensorscope.loading.arrays import with_tensors
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import counted, listed, shortened
from tensorscope.torch_compat import offloading
from tensorscope.torch_compat.internals import (
    no_torch_function,
    own_members,
)
from tensorscope.torch_compat.nesting import mapped, tensors_in
from tensorscope.tracing.statistics import is_readable

_DTYPES = {
    torch.float32: ("float32", "fp32", "f32", "float"),
    torch.float16: ("float16", "fp16", "f16", "half"),
    torch.bfloat16: ("bfloat16", "bf16", "bfloat16"),
    torch.float64: ("float64", "fp64", "f64", "double"),
}  # the last name of each is the Module method, which unlike `to` leaves complex tensors alone


def parse_device(device: str | int | torch.device) -> torch.device:
    """A device that exists on this machine, with its index filled in."""
    text = f"cuda:{device}" if isinstance(device, int) else str(device)
    text = text.replace(" ", "").lower().replace("gpu", "cuda")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if text == "auto":
        text = accelerator.type if accelerator else "cpu"
    try:
        parsed = torch.device(text)
    except RuntimeError:
        raise LoadError(
            f"{device!r} is not a device. Use 'cpu', 'cuda', 'cuda:0' or 'auto'."
        ) from None
    if parsed.type in ("cpu", "meta"):
        return torch.device(parsed.type)
    if accelerator is None or accelerator.type != parsed.type:
        reason = "torch finds no such device"
        if parsed.type == "cuda" and not torch.backends.cuda.is_built():
            reason = f"torch {torch.__version__} was built without it"
        raise LoadError(
            f"{parsed.type.upper()} is not available: {reason}. Use device='cpu' or 'auto'."
        )
    count = torch.accelerator.device_count()
    if parsed.index is None:
        return torch.device(parsed.type, torch.accelerator.current_device_index())
    if parsed.index >= count:
        raise LoadError(f"There is no {parsed}: this machine has {counted(count, 'device')}.")
    return parsed


def with_float64(asked: object, device: torch.device | None) -> torch.device | None:
    """The device for a model that computes in float64. "auto" then passes Apple's GPUs over."""
    is_unfit = device is not None and device.type == "mps" and str(asked).strip().lower() == "auto"
    return torch.device("cpu") if is_unfit else device


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    """A floating dtype from any of its usual names. Raises `LoadError` for another."""
    text = str(dtype).strip().lower().removeprefix("torch.")
    for known, names in _DTYPES.items():
        if text in names:
            return known
    raise LoadError(f"A model's dtype is float32, float16, bfloat16 or float64, not {dtype!r}.")


def state_of(module: nn.Module) -> Iterator[torch.Tensor]:
    """The module's parameters and buffers."""
    return itertools.chain(module.parameters(), module.buffers())


def device_of(module: nn.Module) -> torch.device | None:
    """Where its tensors are. None if it has none, or they are in several places or offloaded."""
    devices, modules, seen = set(), [module], {id(module)}
    with no_torch_function():
        for member in modules:  # this runs before every trace, and `parameters()` is slow
            if offloading.HOOK in vars(member) and offloading.moves_whole(member):
                return None
            parameters, children, buffers = own_members(member)
            for tensor in (*parameters.values(), *buffers.values()):
                if tensor is not None:
                    devices.add(tensor.device)
            for child in children.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
    device: torch.device | None = devices.pop() if len(devices) == 1 else None
    return None if device and device.type == "meta" and offloading.offloaded(modules) else device


def is_placed(
    tensors: Iterable[torch.Tensor], device: torch.device | None, dtype: torch.dtype | None
) -> bool:
    """Whether all are on the device, and the floating ones have the dtype. None stands for any."""
    return all(
        device in (None, x.device) and (dtype in (None, x.dtype) or not x.is_floating_point())
        for x in tensors
    )


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether an offloader has taken its storage. Torch segfaults on copying such a tensor."""
    return not (tensor.is_meta or nn.parameter.is_lazy(tensor) or is_readable(tensor))


def check_not_freed(tensors: Iterable[torch.Tensor]) -> None:
    """Raise `LoadError` if any is freed, for a model that can be copied only with its values."""
    if any(map(is_freed, tensors)):
        raise LoadError("The model has tensors whose storage was freed, so it cannot be copied.")


def placed(
    module: nn.Module, device: torch.device | None, dtype: torch.dtype | None, owned: bool
) -> nn.Module:
    """The module on that device and dtype. The user's own is copied if anything has to change.

    Args:
        module: The model.
        device: None leaves each tensor where it is.
        dtype: For the floating tensors. None leaves them as they are.
        owned: Whether Tensorscope made the module, and so may change it in place.
    """
    if device is not None and _is_offloaded(module):
        _require_execution_on(module, device)
        device = None
    if is_placed(state_of(module), device, dtype):
        return module
    to_meta = device is not None and device.type == "meta"
    if device is not None and not to_meta and any(x.is_meta for x in state_of(module)):
        raise LoadError(
            f"The model has tensors on the meta device, with no values to move to {device}."
        )
    if to_meta and isinstance(module, torch.jit.ScriptModule):
        raise LoadError("TorchScript cannot move to the meta device.")
    if not owned or to_meta:  # `to("meta")` would untie shared weights
        module = _copied(module, device, dtype)
    if dtype is not None:
        getattr(module, _DTYPES[dtype][-1])()
    return module if device is None else module.to(device)


def placed_inputs(inputs: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    """As `moved_inputs`, and NumPy arrays become tensors."""
    return moved_inputs(with_tensors(inputs), device, dtype)


def moved_inputs(inputs: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    """The inputs with their tensors on that device and dtype, however they are nested.

    A tensor that is in place stays the very same object, as does a container with only such.
    """
    done: dict[int, Any] = {}  # one tensor passed twice must stay one

    def move(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = _moved(item, device, dtype)
        return done[id(item)]

    return mapped(inputs, (torch.Tensor, PackedSequence), move) if device or dtype else inputs


def _is_offloaded(module: nn.Module) -> bool:
    modules = list(module.modules())
    return bool(offloading.offloaded(modules)) or any(map(offloading.moves_whole, modules))


def _require_execution_on(module: nn.Module, device: torch.device) -> None:
    places = {parse_device(x) for x in offloading.execution_devices(module.modules())}
    if places != {device}:
        raise LoadError(
            f"The model has weights that accelerate has offloaded, and runs on "
            f"{listed(sorted(map(str, places)))}. It cannot move to {device}: load it without "
            "`device`."
        )


def _moved(item: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    data = item.data if isinstance(item, PackedSequence) else item  # its sizes stay on the CPU
    with no_torch_function():
        if is_placed([data], device, dtype):
            return item
        if is_freed(data):
            return _freed_twin(data, device, dtype)
    return item.to(
        device=None if data.is_meta else device, dtype=dtype if data.is_floating_point() else None
    )


def _freed_twin(
    tensor: torch.Tensor, device: torch.device | None, dtype: torch.dtype | None
) -> torch.Tensor:
    """A tensor of the same shape in the new place, with its storage freed too."""
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        check_not_freed([tensor])
    precision = dtype if tensor.is_floating_point() else None
    twin = torch.empty_like(tensor, device=device, dtype=precision)
    if not twin.is_meta:
        twin.untyped_storage().resize_(0)
    return nn.Parameter(twin, tensor.requires_grad) if type(tensor) is nn.Parameter else twin


def _copied(module: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> nn.Module:
    try:
        if isinstance(module, torch.jit.ScriptModule):
            check_not_freed(state_of(module))
            return _copied_script(module)
        return copy.deepcopy(module, _ready_copies(module, device, dtype))
    except LoadError:
        raise
    except Exception as error:
        reason = shortened(message_of(error), 200)
        raise LoadError(
            f"The model could not be copied to another device or dtype ({reason}). Move it "
            "yourself with model.to(...), and load it without `device` and `dtype`."
        ) from error


def _copied_script(module: nn.Module) -> nn.Module:
    """`deepcopy` would leave its parameters tied to the user's by autograd."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.jit.save(module, buffer)
        twin: nn.Module = torch.jit.load(io.BytesIO(buffer.getvalue()))
    return twin


def _ready_copies(
    module: nn.Module, device: torch.device | None, dtype: torch.dtype | None
) -> dict[int, Any]:
    """The tensors that `deepcopy` should not copy itself, by their originals' ids."""
    memo: dict[int, Any] = {}
    for child in module.modules():
        # A tensor that a forward left on a module, or that weight_norm computed, refuses.
        for _, member in tensors_in(vars(child), objects=False):
            if is_freed(member):
                memo[id(member)] = _freed_twin(member, None, None)
            elif not member.is_leaf:
                memo[id(member)] = member.detach().clone()
    for tensor in state_of(module):
        if is_freed(tensor):
            memo[id(tensor)] = _freed_twin(tensor, device, dtype)
        elif type(tensor) is nn.Parameter:
            # Straight to its place: the old device may have no room for a second model.
            precision = dtype if tensor.is_floating_point() else None
            data = tensor.detach().to(device, precision, copy=True)
            memo[id(tensor)] = nn.Parameter(data, tensor.requires_grad)
    return memo

"""Models that accelerate has spread over devices, or whose weights it has offloaded.

An offloaded parameter rests on the meta device. A hook puts a new one with the values in its
place for each call of its module, and a new one on the meta device afterwards. Under
`cpu_offload_with_hook` a model instead rests on the CPU, and a call moves it as a whole.
"""

import copy
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tensorscope.torch_compat.internals import no_torch_function, own_buffers, own_parameters
from tensorscope.torch_compat.nesting import tensors_in
from tensorscope.torch_compat.patching import Patch

Function = Callable[..., Any]

_HOOKS = "accelerate.hooks"
HOOK = "_hf_hook"  # a module's attribute
HOOKS_FILE = os.path.join(os.sep, "accelerate", "hooks.py")  # between a call and its forward
WEIGHT_STORES = "accelerate.utils.offload"  # the home of the mappings that hold the values


class _Home(NamedTuple):
    module: Callable[[], nn.Module | None]
    key: str
    call: object  # the outermost that was running


_homes: Any = WeakIdKeyDictionary()
_latest = weakref.WeakKeyDictionary[nn.Module, dict[str, weakref.ref[nn.Parameter]]]()


def is_possible() -> bool:
    return _HOOKS in sys.modules


def home_of(tensor: torch.Tensor) -> tuple[nn.Module, str] | None:
    """The module and the attribute for which a traced call has loaded this tensor."""
    home = _homes.get(tensor) if _latest else None
    return None if home is None or (module := home.module()) is None else (module, home.key)


def execution_devices(modules: Iterable[nn.Module]) -> set[torch.device]:
    """Where the hooks of these modules have them run. Empty if they have none."""
    places = (getattr(x, "execution_device", None) for m in modules for x in _hooks_of(m))
    return {torch.device(x) for x in places if x is not None}


def offloaded(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Those modules whose parameters are replaced at each call."""
    return {x for module in modules for hook in _hooks_of(module) for x in _served(hook, module)}


def moves_whole(module: nn.Module) -> bool:
    """Whether a call takes the module to its device, where it stays until another offloads it."""
    return any(isinstance(x, sys.modules[_HOOKS].CpuOffload) for x in _hooks_of(module))


class Residence:
    """The device of a module that `moves_whole`, as a piece of state that can be put back.

    Its hook looks only at the first parameter, and would leave buffers that were put back alone.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @property
    def device(self) -> str:
        """Interned, since state is compared by identity."""
        return sys.intern(str(next((x.device for x in self._module.parameters()), "cpu")))

    @device.setter
    def device(self, device: str) -> None:
        self._module.to(device)


def is_offloaded(old: object, new: object, owner: nn.Module, modules: Iterable[nn.Module]) -> bool:
    """Whether it was a hook among the modules that put `new` in the place of the owner's `old`."""
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return False
    # A call that fails leaves the values in place. Most owners have a hook of their own.
    is_served = owner in offloaded([owner]) or owner in offloaded(modules)
    return is_served and (old.shape, old.dtype) == (new.shape, new.dtype)


def unload(modules: Iterable[nn.Module]) -> None:
    """Drop the weights that were loaded for calls which never reached their end."""
    for module in modules:
        for hook in _hooks_of(module):
            held = (x for served in _served(hook, module) for x in served.parameters(False))
            if not all(x.is_meta for x in held):
                hook.post_forward(module, None)


@contextmanager
def keeping_loaded(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For a pass that waits inside a layer. Another call of it would drop the layer's weights."""
    served = offloaded(modules) if is_possible() else ()
    with no_torch_function():
        loaded: list[tuple[Any, str, torch.Tensor]] = [
            (members, key, tensor)
            for module in served
            for members in (own_parameters(module), own_buffers(module))
            for key, tensor in members.items()
            if tensor is not None and not tensor.is_meta
        ]
    yield
    with no_torch_function():
        for members, key, tensor in loaded:
            if getattr(members.get(key), "is_meta", False):
                members[key] = tensor


def onloaded_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """As `deepcopy`, but with the offloaded weights in their places, and no hooks.

    A hook leads to the weights of the whole model. They stay only where they join several devices.
    """
    modules = list(module.modules())
    if not offloaded(modules) or len(execution_devices(modules)) > 1:
        return copy.deepcopy(module, memo)
    accelerate = sys.modules[_HOOKS]
    for owner, hook in ((x, hook) for x in modules for hook in _hooks_of(x)):
        memo[id(hook)] = accelerate.ModelHook()
        for name, x in (*owner.named_parameters(), *owner.named_buffers()):
            if x.is_meta and _served(hook, owner) and (hook.place_submodules or "." not in name):
                data = hook.weights_map[name].detach().to(hook.execution_device, x.dtype, copy=True)
                is_parameter = isinstance(x, nn.Parameter)
                memo[id(x)] = nn.Parameter(data, x.requires_grad) if is_parameter else data
    twin: nn.Module = accelerate.remove_hook_from_module(copy.deepcopy(module, memo), recurse=True)
    return twin


def tracer_patches(running: Any) -> tuple[Patch, ...]:
    """They keep the hooks' own work out of a trace, but for moving activations between devices.

    Args:
        running: Its `tracer` is that of the thread which asks.
    """
    unseen: set[int] = set()  # the tracers that are paused for a hook

    def hiding(original: Function) -> Function:
        def run_hook(hook: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (tracer := running.tracer) is None or tracer.paused:
                return original(hook, module, *args, **kwargs)
            try:
                tracer.paused = True
                unseen.add(id(tracer))
                result = original(hook, module, *args, **kwargs)
                for served in _served(hook, module):
                    _note_loaded(served, tracer.current)
                return result
            finally:
                tracer.paused = False
                unseen.discard(id(tracer))

        return run_hook

    def showing(original: Function) -> Function:
        def send_to_device(payload: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
            tracer = running.tracer
            if id(tracer) not in unseen or not _has_to_move(payload, device):
                return original(payload, device, *args, **kwargs)
            try:
                tracer.paused = False
                return original(payload, device, *args, **kwargs)
            finally:
                tracer.paused = True

        return send_to_device

    return (
        Patch(lambda: sys.modules[_HOOKS].AlignDevicesHook, "pre_forward", hiding),
        Patch(lambda: sys.modules[_HOOKS].AlignDevicesHook, "post_forward", hiding),
        Patch(lambda: sys.modules[_HOOKS].CpuOffload, "pre_forward", hiding),
        Patch(lambda: sys.modules[_HOOKS], "send_to_device", showing),
    )


def _hooks_of(module: nn.Module) -> Iterator[Any]:
    pending = [vars(module)[HOOK]] if HOOK in vars(module) else []
    for hook in pending:
        pending += getattr(hook, "hooks", ())  # several, as a `SequentialHook`
        yield hook


def _served(hook: Any, module: nn.Module) -> Iterable[nn.Module]:
    if not getattr(hook, "offload", False):
        return ()
    return module.modules() if hook.place_submodules else (module,)


def _note_loaded(module: nn.Module, call: Any) -> None:
    """A layer that runs twice in one outermost call gets the same parameters again, if the graph
    still has them. Each would otherwise have a part of the gradient."""
    while call is not None and call.parent is not None:
        call = call.parent
    parameters, latest = own_parameters(module), _latest.setdefault(module, {})
    for key, loaded in parameters.items():
        if loaded is None or loaded.is_meta:
            continue
        earlier = latest[key]() if key in latest else None
        if earlier is not None and call is not None and _homes[earlier].call is call:
            parameters[key] = earlier
        else:
            latest[key], _homes[loaded] = weakref.ref(loaded), _Home(weakref.ref(module), key, call)


def _has_to_move(payload: Any, device: Any) -> bool:
    with no_torch_function():
        tensors = tensors_in(payload, objects=False) if device is not None else ()
        return any(x.device != torch.device(device) for _, x in tensors)

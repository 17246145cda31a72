"""Hooks that are registered again and again, and never removed."""

from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from tensorscope.checks.catalog import define
from tensorscope.checks.guard import guarded
from tensorscope.record.notation import counted
from tensorscope.record.steps import Site
from tensorscope.torch_compat import loop_patches
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.events import Call

HOOKS_ACCUMULATE = define("hooks-accumulate", "A module gains a hook at every call.", "warning")

_REPEATS = 4
_MAX_KEYS = 10_000


class AccumulatingHooks(Detector):
    """Counts the hooks that one line has left on one module, each from another call of the loop."""

    checks = (HOOKS_ACCUMULATE,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._calls = 0
        # Each hook's handle, with the call and the iteration in which it was registered.
        self._added: dict[tuple[int, Site], list[tuple[RemovableHandle, int, int]]] = {}

    def start(self, undo: UndoStack) -> None:
        for interception in loop_patches.REGISTER_HOOK:
            interception.hold(undo, self._register)

    def before_call(self, call: Call) -> None:
        self._calls += 1
        if self._calls == _REPEATS:
            self.loop.checked.add(HOOKS_ACCUMULATE.code)

    def _register(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        handle = original(module, *args, **kwargs)
        with guarded(self.loop.record, f"The check for `{HOOKS_ACCUMULATE.code}`"):
            self._note(original.__name__, module, handle)
        return handle

    def _note(self, op: str, module: nn.Module, handle: RemovableHandle) -> None:
        site = self.loop.here()
        key = id(module), site
        added = [x for x in self._added.get(key, ()) if _is_registered(x[0])]
        if not added or added[-1][1] != self._calls:
            added.append((handle, self._calls, self.loop.iterations.number))
        self._added[key] = added[:_REPEATS]
        if len(self._added) > _MAX_KEYS:
            self._added = {k: x for k, x in self._added.items() if _is_registered(x[0][0])}
        if len(added) == _REPEATS:
            path = self.loop.modules.names.of(module).path
            violation = HOOKS_ACCUMULATE(
                f"{f'`{path}`' if path else 'The model'} has {counted(len(added), 'hook')} from "
                "this line so far. All of them run at each call, and keep what they refer to.",
                hint="Register the hook once, or keep its handle and call `handle.remove()`.",
            )
            cause = "One more is registered for each call, and none is removed."
            self.loop.report(
                violation, site, added[0][2], op=op, module=path, cause=cause, key=site
            )


def _is_registered(handle: RemovableHandle) -> bool:
    return handle.id in (handle.hooks_dict_ref() or ())

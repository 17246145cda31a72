"""The calls into dynamo's frame evaluation that differ between the supported releases of torch."""

from types import CodeType
from typing import Any

import torch

from tensorscope.torch_compat.undo import UndoStack

_frames: Any = torch._C._dynamo.eval_frame


def collect_compiled_frames(undo: UndoStack) -> list[object]:
    """A list that gains an item when dynamo runs a frame compiled, until the stack closes."""
    ran: list[object] = []
    if hasattr(_frames, "set_bytecode_debugger_callback"):
        before = _frames.get_bytecode_debugger_callback()
        undo.callback(_frames.set_bytecode_debugger_callback, before)
        _frames.set_bytecode_debugger_callback(ran.append)
        return ran

    def after_lookup(is_hit: bool) -> bool:
        if is_hit := users_hook(is_hit) if users_hook else is_hit:
            ran.append(True)
        return is_hit

    users_hook = _frames.set_guard_complete_hook(after_lookup)
    undo.callback(_frames.set_guard_complete_hook, users_hook)
    compiled = torch._dynamo.convert_frame.register_bytecode_hook(lambda _, new: ran.append(new))
    undo.callback(compiled.remove)
    return ran


def has_compilations(code: CodeType) -> bool:
    """In any region."""
    count = getattr(_frames, "_get_total_cache_entry_count", _frames._debug_get_cache_entry_list)
    return bool(count(code))


def enter_region(region: int) -> None:
    """Gives the running compiled function a cache of its own, until it returns."""
    if hasattr(_frames, "set_eval_frame_isolate_recompiles_id"):
        _frames.set_eval_frame_isolate_recompiles_id(region)


def allow_graph_breaks() -> None:
    """In the running compiled function, which has `fullgraph=True`, until it returns."""
    if hasattr(_frames, "set_fullgraph_error_on_nested_compile"):
        _frames.set_fullgraph_error_on_nested_compile(False)
    else:
        _frames.set_eval_frame_override(_frames._EvalFrameOverride.NONE)

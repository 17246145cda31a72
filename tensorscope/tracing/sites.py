"""Finds the line behind an op or a module call, and the path to it from the start of the run."""

import contextlib
import dis
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from tensorscope.record.steps import NOWHERE, Site
from tensorscope.torch_compat.compiled_code import is_in_compiled_code
from tensorscope.torch_compat.internals import CALLS_FORWARD, has_compiler
from tensorscope.torch_compat.offloading import HOOKS_FILE
from tensorscope.tracing.ownership import is_generated, is_installed

Invoker = Callable[[Callable[..., Any], Any, Any], Any]

# Code from an ONNX file names its nodes in this global, and its operators have their own file name.
NODE_BY_LINE, ONNX_OPERATORS = ".nodes", "<onnx operators>"

_TORCH = str(Path(torch.__file__).parent) + os.sep
_TENSORSCOPE = str(Path(__file__).parents[1]) + os.sep
_API = _TENSORSCOPE + "api" + os.sep
_DEBUGGER = _TENSORSCOPE + os.path.join("session", "debugging.py")
_MAX_CACHED = 20_000  # sites
_REDISPATCH = torch.overrides.handle_torch_function.__code__
# Once a loop is warm, Python 3.11 calls a C function from this instruction, the one before `CALL`.
_PRECALL = dis.opmap.get("PRECALL")
# One line, so that moving its first line moves all of it.
_INVOKE = (lambda func, args, kwargs: func(*args, **kwargs)).__code__.replace(co_name="<op>")


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    """Whether this file is part of the user's program, be it in an installed package."""
    # `<eval_with_key>` is the code that torch.fx generates, and decorators go through contextlib.
    others = (_TORCH, _TENSORSCOPE, "<eval_with_key>", contextlib.__file__, ONNX_OPERATORS)
    if file.endswith(HOOKS_FILE):
        return False
    return not file.startswith(others)


@functools.lru_cache(maxsize=4096)
def is_own(file: str) -> bool:
    """Whether the user wrote this file, as opposed to installing it."""
    return is_users(file) and not is_installed(file)


def is_librarys(frame: FrameType) -> bool:
    return not is_own(frame.f_code.co_filename) or is_generated(frame)


def site_at(frame: FrameType, line: int, offset: int, caller: Site = NOWHERE) -> Site:
    return _site(frame, line, offset, is_librarys(frame), caller)


def _site(
    frame: FrameType,
    line: int,
    offset: int,
    in_library: bool,
    caller: Site,
    starts_run: bool = False,
    indirect: bool = False,
) -> Site:
    code, node = frame.f_code, frame.f_globals.get(NODE_BY_LINE, {}).get(line, "")
    if code.co_code[offset] == _PRECALL:
        offset += 4
    place = code.co_filename, line, code, offset, node, in_library, caller if caller.file else None
    return Site(*place, starts_run=starts_run, indirect=indirect)


def _calls_api(frame: FrameType, inner: FrameType | None) -> bool:
    """In the debugger's thread, an `invoker` stands for the line that called it."""
    if frame.f_code.co_name == _INVOKE.co_name and frame.f_back is not None:
        return frame.f_back.f_code.co_filename == _DEBUGGER
    while inner is not None and inner is not frame and inner.f_back is not frame:
        inner = inner.f_back
    return inner is not None and inner.f_code.co_filename.startswith(_API)


def is_machinery(code: CodeType) -> bool:
    """Whether a frame of this code is on the stack only because of the tracer."""
    return (
        code.co_filename.startswith(_TENSORSCOPE)
        or code.co_name == _INVOKE.co_name
        or code is _REDISPATCH
    )


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of every function and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def users_site(frame: FrameType | None) -> Site:
    """The innermost place outside torch and Tensorscope, from this frame up."""
    return Sites().users(frame)


def frame_site(frame: FrameType) -> Site:
    """Where this frame is now, be it one of torch's, with its path."""
    return site_at(frame, frame.f_lineno, frame.f_lasti, users_site(frame.f_back))


def as_if_from(site: Site, here: Site, there: Site) -> Site:
    """A site in a rerun that was started `here`, with the path that it had from `there`."""
    path = list(site.path())
    if here in path:
        del path[path.index(here) :]
    elif not (path[-1].in_library and there.file):
        return site
    for inner in reversed(path):
        there = replace(inner, caller=there)
    return there


@dataclass
class SiteCache:
    """What the runs of one scope share. It holds code, and nothing of the model.

    Attributes:
        sites: By code, offset, caller and `indirect`.
        located: By the running call's site, and the code and offset of each frame since. Each
            entry also has whether that is compiled code, and the objects behind its key.
    """

    sites: dict[tuple[int, int, int, bool], Site] = field(default_factory=dict)
    located: dict[tuple[int, ...], tuple[tuple[Site, Invoker], bool, object]] = field(
        default_factory=dict
    )


class Sites:
    """Finds and caches the site of each calling frame. A path that is taken again is shared.

    Keys are ids, because hashing a code object reads all of it. The entries keep it alive.

    Attributes:
        boundary: The frame that started the run. A path ends at the first line of the user's own
            from there up; without one, at the first of all.
        call_frame: The tracer's frame round the innermost running call.
        call_site: That call's site, where the paths inside it go on.
    """

    def __init__(self, cache: SiteCache | None = None) -> None:
        cache = cache or SiteCache()
        if len(cache.sites) > _MAX_CACHED:  # each cell that is run is the start of new paths
            cache.sites, cache.located = {}, {}
        self._sites, self._located = cache.sites, cache.located
        self.met_compiled_code = False
        self.boundary: FrameType | None = None
        self.call_frame: FrameType | None = None
        self.call_site = NOWHERE
        self._temporary: list[tuple[int, ...]] = []  # keys of `located` for this run alone
        self._in_library: dict[int, bool] = {}  # by code
        self._callers: dict[tuple[int, int], tuple[Site | None, Invoker, CodeType]] = {}

    def locate(self, frame: FrameType) -> tuple[Site, Invoker]:
        """The site of what this frame is calling, and an `invoker` for it.

        Inside a call, that depends only on the few frames since, so it is worked out once.
        """
        if frame.f_code is _REDISPATCH and frame.f_back and frame.f_back.f_back:
            frame = frame.f_back.f_back
        if (last := self.call_frame) is None:
            return self._walk(frame)
        key: tuple[int, ...] = id(self.call_site), id(frame.f_code), frame.f_lasti
        outer: Any = frame.f_back
        while outer is not last:
            if outer is None:
                return self._walk(frame)
            if (code := outer.f_code) is CALLS_FORWARD and outer.f_back.f_back is last:
                break
            key += id(code), outer.f_lasti
            outer = outer.f_back
        if (entry := self._located.get(key)) is None:
            frames = itertools.islice(traceback.walk_stack(frame), len(key) // 2)
            held = self.call_site, [x.f_code for x, _ in frames]
            is_compiled = has_compiler() and is_in_compiled_code(frame, last)
            entry = self._located[key] = self._walk(frame), is_compiled, held
            if not _has_lasting_globals(frame):
                self._temporary.append(key)
        if entry[1]:
            self.met_compiled_code = True
        return entry[0]

    def outermost(self, frame: FrameType) -> Site:
        """The site of a call that no other is round."""
        self.met_compiled_code |= has_compiler() and is_in_compiled_code(frame)
        return self.users(frame)

    def close(self) -> None:
        """The run has ended."""
        self.boundary = self.call_frame = None
        while self._temporary:
            self._located.pop(self._temporary.pop(), None)

    def _walk(self, frame: FrameType) -> tuple[Site, Invoker]:
        code = frame.f_code
        key = (id(code), frame.f_lasti)
        entry = self._callers.get(key)
        if entry is None:
            self.met_compiled_code |= has_compiler() and is_in_compiled_code(frame)
            site = self.users(frame)
            is_fixed = self.boundary is None and site.code is code and not site.in_library
            entry = self._callers[key] = (site if is_fixed else None, invoker(frame), code)
            return site, entry[1]
        return entry[0] or self.users(frame), entry[1]

    def users(self, frame: FrameType | None) -> Site:
        """The innermost site from this frame up, with its path."""
        sites, boundary, first = self._sites, self.boundary, frame
        passed: list[tuple[FrameType, bool, bool]] = []
        site, indirect, outermost_own = NOWHERE, False, None
        while frame is not None:
            code = frame.f_code
            if frame is boundary:
                boundary, indirect = None, indirect or not is_users(code.co_filename)
            if is_users(code.co_filename):
                if (in_library := self._in_library.get(id(code))) is None:
                    in_library = self._in_library[id(code)] = is_librarys(frame)
                passed.append((frame, in_library, indirect))
                indirect = False
                if not in_library:
                    outermost_own = len(passed)
                    if boundary is None:
                        break
            elif frame is self.call_frame:
                site = self.call_site
                break
            elif not indirect:
                indirect = not code.co_filename.startswith(_TENSORSCOPE)
            frame = frame.f_back
        else:
            passed = passed[:outermost_own]  # the boundary has returned
        while passed:
            frame, in_library, indirect = passed.pop()
            key = (id(frame.f_code), frame.f_lasti, id(site), indirect)
            if key not in sites:
                starts_run = not in_library and _calls_api(frame, first)
                place = frame, frame.f_lineno, frame.f_lasti
                sites[key] = _site(*place, in_library, site, starts_run, indirect)
            site = sites[key]
        return site


def _has_lasting_globals(frame: FrameType) -> bool:
    """An `invoker` holds them. Those given to `exec` may hold tensors, and differ next time."""
    variables = frame.f_globals
    module = sys.modules.get(variables.get("__name__", ""))
    return getattr(module, "__dict__", None) is variables or NODE_BY_LINE in variables


def invoker(frame: FrameType) -> Invoker:
    """A function that makes a call as if from this frame's line.

    Torch attributes a warning to the calling frame. Were that the tracer's, the warning would
    name the wrong file, slip past the user's filters and show once for all lines.
    """
    code = _INVOKE.replace(co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno or 1)
    return FunctionType(code, frame.f_globals)

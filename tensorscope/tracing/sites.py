"""Finds the line behind an op, and the path to it from the user's own."""

import contextlib
import dis
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from tensorscope.record.steps import NOWHERE, Site
from tensorscope.torch_compat.compiled_code import is_in_compiled_code
from tensorscope.torch_compat.internals import has_compiler
from tensorscope.tracing.ownership import is_generated, is_installed

Invoker = Callable[[Callable[..., Any], Any, Any], Any]

# Code from an ONNX file names its nodes in this global, and its operators have their own file name.
NODE_BY_LINE, ONNX_OPERATORS = ".nodes", "<onnx operators>"

_TORCH = str(Path(torch.__file__).parent) + os.sep
_TENSORSCOPE = str(Path(__file__).parents[1]) + os.sep
_API = _TENSORSCOPE + "api" + os.sep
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
    return not file.startswith(others)


@functools.lru_cache(maxsize=4096)
def is_own(file: str) -> bool:
    """Whether the user wrote this file, as opposed to installing it."""
    return is_users(file) and not is_installed(file)


def is_librarys(frame: FrameType) -> bool:
    return not is_own(frame.f_code.co_filename) or is_generated(frame)


def site_at(frame: FrameType, line: int, offset: int, caller: Site = NOWHERE) -> Site:
    return _site(frame, line, offset, is_librarys(frame), caller)


def _site(frame: FrameType, line: int, offset: int, in_library: bool, caller: Site) -> Site:
    code, node = frame.f_code, frame.f_globals.get(NODE_BY_LINE, {}).get(line, "")
    if code.co_code[offset] == _PRECALL:
        offset += 4
    return Site(
        code.co_filename, line, code, offset, node, in_library, caller if caller.file else None
    )


def _calls_api(frame: FrameType, inner: FrameType | None) -> bool:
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
    if site == here:
        return there
    if site.caller is None:
        return replace(site, caller=there) if site.in_library and there.file else site
    return replace(site, caller=as_if_from(site.caller, here, there))


class Sites:
    """Finds and caches the site of each calling frame. A path that is taken again is shared.

    Keys are ids, because hashing a code object reads all of it. The entries keep it alive.

    Attributes:
        calls: The ids of frames that are known to be running, as those of module calls are. Their
            callers cannot move, so each holds its path once that has been walked.
    """

    def __init__(self) -> None:
        self.met_compiled_code = False
        self.calls: dict[int, Site | None] = {}
        self._in_library: dict[int, bool] = {}  # by code
        self._sites: dict[tuple[int, int, int], Site] = {}  # by code, offset and caller
        self._callers: dict[tuple[int, int], tuple[Site | None, Invoker, CodeType]] = {}

    def locate(self, frame: FrameType) -> tuple[Site, Invoker]:
        """The site of an op that this frame called, and an `invoker` for it."""
        if frame.f_code is _REDISPATCH and frame.f_back and frame.f_back.f_back:
            frame = frame.f_back.f_back
        code = frame.f_code
        key = (id(code), frame.f_lasti)
        entry = self._callers.get(key)
        if entry is None:
            self.met_compiled_code |= has_compiler() and is_in_compiled_code(frame)
            site = self.users(frame)
            is_fixed = site.code is code and not site.in_library
            entry = self._callers[key] = (site if is_fixed else None, invoker(frame), code)
            return site, entry[1]
        return entry[0] or self.users(frame), entry[1]

    def users(self, frame: FrameType | None) -> Site:
        """The innermost site from this frame up, with its path as far as the user's own line."""
        calls, sites, site, first = self.calls, self._sites, NOWHERE, frame
        passed: list[FrameType | int] = []  # libraries' frames, and the ids of new calls among them
        while frame is not None:
            code = frame.f_code
            if is_users(code.co_filename):
                if (in_library := self._in_library.get(id(code))) is None:
                    in_library = self._in_library[id(code)] = is_librarys(frame)
                if not in_library:
                    key = (id(code), frame.f_lasti, 0)
                    if key not in sites:
                        own = _site(frame, frame.f_lineno, key[1], False, NOWHERE)
                        sites[key] = (
                            replace(own, starts_run=True) if _calls_api(frame, first) else own
                        )
                    site = sites[key]
                    break
                passed.append(frame)
            elif passed and id(frame) in calls:
                if known := calls[id(frame)]:
                    site = known
                    break
                passed.append(id(frame))
            frame = frame.f_back
        while passed:
            if isinstance(inner := passed.pop(), int):
                calls[inner] = site
            else:
                key = (id(inner.f_code), inner.f_lasti, id(site))
                if key not in sites:
                    sites[key] = _site(inner, inner.f_lineno, key[1], True, site)
                site = sites[key]
        return site


def invoker(frame: FrameType) -> Invoker:
    """A function that makes a call as if from this frame's line.

    Torch attributes a warning to the calling frame. Were that the tracer's, the warning would
    name the wrong file, slip past the user's filters and show once for all lines.
    """
    code = _INVOKE.replace(co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno or 1)
    return FunctionType(code, frame.f_globals)

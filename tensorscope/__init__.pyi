from typing import Any

from tensorscope.api.breakpoint import Breakpoint
from tensorscope.api.checking import check, rule
from tensorscope.api.comparison import Comparison, compare
from tensorscope.api.conversion import convert
from tensorscope.api.debugger import Debugger
from tensorscope.api.function import Function
from tensorscope.api.graph import Graph
from tensorscope.api.handle import Handle
from tensorscope.api.job_trace import JobTrace
from tensorscope.api.operators import operator
from tensorscope.api.saved import open
from tensorscope.api.scope import Scope, load, trace
from tensorscope.api.tensor import show
from tensorscope.api.trace import Trace
from tensorscope.api.watch import Watch
from tensorscope.errors import (
    HookError,
    LoadError,
    NonFiniteError,
    ReplayError,
    SaveError,
    TensorscopeError,
    TensorscopeWarning,
    UnsupportedError,
    UsageError,
)
from tensorscope.hooks.taps import tap

__all__ = [
    "Breakpoint",
    "Comparison",
    "Debugger",
    "Function",
    "Graph",
    "Handle",
    "HookError",
    "JobTrace",
    "LoadError",
    "NonFiniteError",
    "ReplayError",
    "SaveError",
    "Scope",
    "TensorscopeError",
    "TensorscopeWarning",
    "Trace",
    "UnsupportedError",
    "UsageError",
    "Watch",
    "check",
    "compare",
    "convert",
    "load",
    "open",
    "operator",
    "rule",
    "show",
    "tap",
    "trace",
]

def load_ipython_extension(shell: Any) -> None: ...

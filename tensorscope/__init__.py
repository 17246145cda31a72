"""A notebook-first debugger for PyTorch and ONNX models that names the cause."""

import importlib as _importlib
import typing as _typing

# A name is imported on first use, so a model that only calls `ts.tap` does not wait for pandas.
# `__init__.pyi` has the same names for editors and type checkers.
_HOMES = {
    "api.breakpoint": ["Breakpoint"],
    "api.checking": ["check", "rule"],
    "api.comparison": ["Comparison", "compare"],
    "api.conversion": ["convert"],
    "api.debugger": ["Debugger"],
    "api.function": ["Function"],
    "api.graph": ["Graph"],
    "api.handle": ["Handle"],
    "api.job_trace": ["JobTrace"],
    "api.operators": ["operator"],
    "api.saved": ["open"],
    "api.scope": ["Scope", "load", "trace"],
    "api.tensor": ["show"],
    "api.trace": ["Trace"],
    "api.watch": ["Watch"],
    "hooks.taps": ["tap"],
    "errors": [
        "HookError",
        "LoadError",
        "NonFiniteError",
        "ReplayError",
        "SaveError",
        "TensorscopeError",
        "TensorscopeWarning",
        "UnsupportedError",
        "UsageError",
    ],
}

__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            found = globals()[name] = getattr(_importlib.import_module(f"{__name__}.{home}"), name)
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: _typing.Any) -> None:
    """What `%load_ext tensorscope` calls."""
    from tensorscope.jupyter.magics import register

    register(shell)

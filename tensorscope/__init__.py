"""A notebook-first debugger for PyTorch and ONNX models that names the cause."""

import sys as _sys
import typing as _typing

import lazy_loader as _lazy_loader

from tensorscope.api import live as _live

# `__init__.pyi` lists the public names. Each is imported on first use, so a model that only calls
# `ts.tap` does not wait for pandas.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)


def load_ipython_extension(shell: _typing.Any) -> None:
    """Add the magics and the sidebar's comm to an IPython shell. `%load_ext` calls this.

    Args:
        shell: The `InteractiveShell`.
    """
    from tensorscope.jupyter.magics import register

    register(shell)


def _widget_bundle(shown: object) -> _live.Bundle:
    from tensorscope.jupyter.widget import mime_bundle

    return mime_bundle(shown)


def _follow_watch(*watch: _typing.Any) -> None:
    if "ipykernel" in _sys.modules:  # a script does not wait for IPython to load
        from tensorscope.jupyter.live_watch import live_watches

        live_watches.follow(*watch)


# Assigned, since %reload_ext runs this again.
_live.renderers[:] = [_widget_bundle]
_live.followers[:] = [_follow_watch]

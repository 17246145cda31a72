"""A loaded model, and the ways to run it."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from tensorscope.api.debugger import Debugger
from tensorscope.api.graph import Graph
from tensorscope.api.handle import Handle
from tensorscope.api.trace import Trace, TraceBlock
from tensorscope.checks.diagnosis import Exemption
from tensorscope.checks.expectations import Extent, parse_expectation
from tensorscope.errors import NotApplicableError, UsageError
from tensorscope.hooks.kept import SIDES, parse_size
from tensorscope.hooks.patterns import Selector
from tensorscope.hooks.runner import Callback, Hook
from tensorscope.loading.sources import Source, load_source
from tensorscope.record.notation import listed
from tensorscope.session.probe import probe
from tensorscope.session.recording import Recording
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import workspace
from tensorscope.views.scope_html import scope_facts, scope_html
from tensorscope.views.tables.trace_tables import weights_table

if TYPE_CHECKING:
    from tensorscope.api.watch import Watch
    from tensorscope.loading.onnx_files import OnnxFile


class Scope:
    """A model with its hooks. `ts.load` makes one. Nothing is attached to the model itself.

    >>> scope = ts.load(model)
    >>> scope.hook("*.attn")
    >>> trace = scope.run(ids)
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._graph: Graph | None = None

    @property
    def model(self) -> Callable[..., Any]:
        """The callable that runs: your own object, or a copy if it had to move."""
        return self._setup.loaded.model

    @property
    def source(self) -> str:
        """The PyTorch code that was generated from an ONNX file."""
        return self._onnx("source", "For a PyTorch model, see inspect.getsource.").generated.source

    @property
    def graph(self) -> Graph:
        """The graph of an ONNX file. Nothing runs and no weight is read.

        >>> ts.load("model.onnx").graph.find("*attn*")
        """
        if self._graph is None:
            self._graph = Graph(self._onnx("graph", "Run it, and use trace.graph.").structure)
        return self._graph

    @property
    def weights(self) -> pd.DataFrame:
        """A row per tensor that an ONNX file stores. None of them is read.

        >>> ts.load("model.onnx").weights.groupby("owner").bytes.sum()
        """
        return weights_table(self._onnx("weights", "See scope.model.state_dict().").weights)

    def example_inputs(self, /, **sizes: int | Sequence[int]) -> dict[str, Any]:
        """Inputs that fit an ONNX file, by name. A keyword sets a size that the file names, or
        the whole shape of an input.

        >>> scope.run(**scope.example_inputs(batch_size=2))
        """
        return self._onnx("example_inputs", "No other model declares its inputs.").examples(sizes)

    @property
    def budget(self) -> int:
        """The most bytes that hooks may keep in one trace. It can be set as in "4GiB"."""
        return self._setup.budget

    @budget.setter
    def budget(self, size: float | str) -> None:
        self._setup.budget = parse_size(size)

    @property
    def has_hooks(self) -> bool:
        """Whether there is any hook or expectation."""
        return bool(self._setup.hooks)

    def hook(
        self,
        pattern: str | Sequence[str],
        callback: Callback | None = None,
        *,
        exclude: str | Sequence[str] | None = None,
        on: str = "output",
        every: bool = False,
    ) -> Handle:
        """Keep what matches a glob in `trace.tensors`, or call `callback(name, tensor, layer)`.

        A tensor that the callback returns replaces the value. `on` is "output", "input" or
        "grad". With `every`, the hook fires on each tensor there, not only the first.

        >>> scope.hook("*.mlp", lambda name, x, layer: x * 0, exclude="*.0.*")
        """
        if on not in SIDES:
            raise UsageError(f"`on` is {listed(map(repr, SIDES), 'or')}, not {on!r}.")
        if callback is not None:
            _check_callback(callback)
        return self._add(Hook(self._setup.target(pattern, exclude), callback, on, every))

    def expect(
        self,
        pattern: str | Sequence[str],
        *,
        shape: Sequence[Extent] | None = None,
        dtype: torch.dtype | str | None = None,
        finite: bool = False,
        range: Sequence[float | None] | None = None,
        exclude: str | Sequence[str] | None = None,
        on: str = "output",
    ) -> Handle:
        """Check whatever matches in each run. A value that fails is a finding, and the run goes on.

        A named size must be the same wherever it appears in one call of the model. None is any
        size, and `...` any number of axes.

        >>> scope.expect("*.attn", shape=("batch", "seq", 768), finite=True, range=(-50, 50))
        """
        if on not in ("output", "input"):
            raise UsageError(f"`on` is 'output' or 'input', not {on!r}.")
        expectation = parse_expectation(shape, dtype, finite, range)
        return self._add(Hook(self._setup.target(pattern, exclude), None, on, False, expectation))

    def ignore(self, check: str, pattern: str | Sequence[str] = "*") -> None:
        """Switch off a warning, by its code, in the modules or ops that match.

        >>> scope.ignore("dropout-in-eval", "*.head")
        """
        self._setup.exemptions.append(Exemption(check, Selector(pattern)))

    def clear_hooks(self) -> None:
        """Remove every hook and expectation."""
        self._setup.hooks.clear()

    def run(self, /, *args: Any, **kwargs: Any) -> Trace:
        """Trace one call. If the model raises, the trace keeps the error and explains it.

        >>> scope.run(ids, attention_mask=mask).findings
        """
        workspace.announce(self)
        return _run(self._setup, args, kwargs)

    def record(self) -> AbstractContextManager[Trace, None]:
        """Trace whatever the block runs. An error is explained, and then goes on as usual.

        >>> with scope.record() as trace:
        ...     scope.model.generate(ids, max_new_tokens=5)
        """
        workspace.announce(self)
        return TraceBlock(Recording(self._setup, has_body=True))

    def debug(self, /, *args: Any, **kwargs: Any) -> Debugger:
        """Start a call and pause it after step 0. Other cells can run meanwhile.

        >>> dbg = scope.debug(ids)
        """
        workspace.announce(self)
        return Debugger(*self._setup.prepared(args, kwargs))

    def probe(
        self,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        batch_axis: int | None = 0,
        causal_axis: int | None = None,
    ) -> Trace:
        """Run the model several times to find silent bugs: an output that does not repeat,
        samples that affect each other and, given `causal_axis`, positions that see the future.

        The model and the random generators are left as they were, and hooks do not fire.

        >>> scope.probe(ids, causal_axis=1).findings
        """
        workspace.announce(self)
        prepared = self._setup.prepared(args, dict(kwargs or {}))
        return workspace.announce(Trace(probe(*prepared, batch_axis, causal_axis)))

    def watch(self, directory: str | os.PathLike[str] | None = None, stop: bool = True) -> "Watch":
        """Go round a training loop, and explain its first exception or non-finite value.

        The trace of that iteration is saved in `directory`. With `stop=False` the loop goes on.

        >>> with scope.watch("failures") as watch:
        ...     train(model)
        """
        from tensorscope.api.watch import Watch

        workspace.announce(self)
        return Watch(self._setup, directory, stop)

    def __repr__(self) -> str:
        return f"Scope({', '.join([self._setup.loaded.name, *scope_facts(self._setup.loaded)])})"

    def _repr_html_(self) -> str:
        return scope_html(self._setup.loaded, self._setup.hooks)

    def _onnx(self, member: str, advice: str) -> "OnnxFile":
        loaded = self._setup.loaded
        if loaded.onnx is None:
            raise NotApplicableError(
                f"scope.{member} is for ONNX files, and {loaded.name} is not one. {advice}"
            )
        return loaded.onnx

    def _add(self, hook: Hook) -> Handle:
        self._setup.hooks.append(hook)
        workspace.announce(self)
        return Handle(hook, self._setup.hooks)


def load(
    model: Source,
    *,
    device: str | int | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    stats: bool = True,
    trust: bool = False,
) -> Scope:
    """Load a module, a function, an ONNX, `.pt2` or TorchScript file, or "hf:NAME".

    Your own module never moves: if `device` or `dtype` differs, a copy does. `stats=False` skips
    the statistics of each step. `trust=True` allows pickles, which can run any code.

    >>> scope = ts.load("hf:distilbert/distilgpt2", device="auto")
    """
    return workspace.announce(Scope(Setup(load_source(model, device, dtype, trust), stats)))


def trace(model: Source, /, *args: Any, **kwargs: Any) -> Trace:
    """Short for `ts.load(model).run(*args, **kwargs)`.

    >>> ts.trace(model, x).steps
    """
    return _run(Setup(load_source(model, None, None, trust=False)), args, kwargs)


def setup_of(scope: Scope) -> Setup:
    """The engine's side of a scope."""
    return scope._setup


def _run(setup: Setup, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    setup, arguments = setup.prepared(args, kwargs)
    recording = Recording(setup)
    trace = workspace.announce(Trace(recording.run))
    recording.call(setup.loaded.model, *arguments)
    return trace


def _check_callback(callback: object) -> None:
    usage = "A callback takes (name, tensor, layer_index)"
    if not callable(callback):
        raise UsageError(f"{usage}; got {callback!r}. For several patterns, pass one list.")
    try:
        inspect.signature(callback).bind("", None, 0)
    except TypeError:
        raise UsageError(f"{usage}, but this one takes {inspect.signature(callback)}.") from None
    except ValueError:  # a builtin with no signature
        return

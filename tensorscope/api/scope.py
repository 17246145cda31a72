"""A loaded model, and the ways to run it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from tensorscope.api.debugger import Debugger
from tensorscope.api.graph import Graph
from tensorscope.api.handle import Handle
from tensorscope.api.profile import Profile
from tensorscope.api.trace import Trace, TraceBlock
from tensorscope.api.watch import Watch
from tensorscope.checks.diagnosis import Exemption
from tensorscope.checks.expectations import Extent, parse_expectation
from tensorscope.checks.probing.experiments import ProbeOptions
from tensorscope.errors import NotApplicableError
from tensorscope.hooks.kept import parse_size
from tensorscope.hooks.patterns import Selector
from tensorscope.hooks.runner import Callback, Hook
from tensorscope.loading.origins import Origin
from tensorscope.loading.sources import Source, load_source, load_untrusted
from tensorscope.session.adding_hooks import add_expectation, add_hook
from tensorscope.session.calling import traced_call
from tensorscope.session.probe import probe
from tensorscope.session.profiling import profile, profile_options
from tensorscope.session.recording import Recording
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import workspace
from tensorscope.views.reports.scope import scope_report
from tensorscope.views.tables.trace_tables import weights_table

if TYPE_CHECKING:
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
            structure = self._onnx("graph", "Run it, and use trace.graph.").structure
            self._graph = Graph(structure, setup=self._setup)
        return self._graph

    @property
    def weights(self) -> pd.DataFrame:
        """A row per tensor that an ONNX file stores. None of them is read.

        >>> ts.load("model.onnx").weights.groupby("owner").bytes.sum()
        """
        return weights_table(self._onnx("weights", "See scope.model.state_dict().").weights)

    def example_inputs(self, /, **sizes: int | Sequence[int]) -> dict[str, Any]:
        """Make up inputs that fit an ONNX file.

        >>> scope.run(**scope.example_inputs(batch_size=2))

        Args:
            **sizes: A number for a size that the file names, or the whole shape of an input.

        Returns:
            The inputs, by name.

        Raises:
            UsageError: The model is not an ONNX file, or the file has no such size or input.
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
        """Keep the tensors that match a pattern in `trace.tensors`, or pass them to a callback.

        >>> scope.hook("*.mlp", lambda name, x, layer: x * 0, exclude="*.0.*")

        Args:
            pattern: A glob or a list of them, over modules' paths ("*.attn"), ops
                ("*.attn:softmax") and taps. "" is the model itself.
            callback: Called as `callback(name, tensor, layer_index)` instead of keeping the
                tensor. A tensor that it returns replaces the value.
            exclude: Patterns to leave out.
            on: "output", "input", or "grad" for the gradient of the output.
            every: Whether to fire on each tensor there, and not only on the first.

        Returns:
            A handle that removes the hook, also as a context manager.

        Raises:
            UsageError: No module matches, or the callback does not take three arguments.
        """
        return self._handle(add_hook(self._setup, pattern, exclude, on, callback, every))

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

        >>> scope.expect("*.attn", shape=("batch", "seq", 768), finite=True, range=(-50, 50))

        Args:
            pattern: A glob or a list of them, over modules' paths ("*.attn"), ops
                ("*.attn:softmax") and taps. "" is the model itself.
            shape: An entry per axis: a number, None for any size, `...` for any number of axes,
                or a name, which must be the same size throughout one call of the model.
            dtype: The dtype, or its name.
            finite: Whether NaN and inf are faults.
            range: The least and the greatest value allowed. Either may be None.
            exclude: Patterns to leave out.
            on: "output" or "input".

        Returns:
            A handle that removes the expectation, also as a context manager.

        Raises:
            UsageError: No module matches, or nothing is expected.
        """
        expectation = parse_expectation(shape, dtype, finite, range)
        return self._handle(add_expectation(self._setup, pattern, exclude, on, expectation))

    def ignore(self, check: str, pattern: str | Sequence[str] = "*") -> None:
        """Switch off a warning in the modules or ops that match.

        >>> scope.ignore("dropout-in-eval", "*.head")

        Args:
            check: The warning's code, or a glob over codes.
            pattern: Where to switch it off, written as for `hook`. By default, everywhere.

        Raises:
            UsageError: No warning has that code. Errors cannot be switched off.
        """
        self._setup.exemptions.append(Exemption(check, Selector(pattern)))

    def clear_hooks(self) -> None:
        """Remove every hook and expectation."""
        self._setup.hooks.clear()

    def run(self, /, *args: Any, **kwargs: Any) -> Trace:
        """Trace one call. If the model raises, the trace keeps the error and explains it.

        >>> scope.run(ids, attention_mask=mask).findings

        Args:
            *args: The model's positional arguments. They are moved to its device. NumPy arrays
                become tensors only if the call fails with them. An "hf:" model also takes a text,
                an image or a sound, or a list of them.
            **kwargs: Its keyword arguments, likewise.

        Returns:
            The trace. Its `output` is the model's result.

        Raises:
            HookError: A hook's callback failed.
        """
        workspace.announce(self)
        return traced_call(self._setup, (args, kwargs), Trace)

    def record(self) -> AbstractContextManager[Trace, None]:
        """Trace whatever a `with` block runs. An error is explained, and then raised as usual.

        >>> with scope.record() as trace:
        ...     scope.model.generate(ids, max_new_tokens=5)

        Returns:
            A context manager that yields the trace, and can be entered once.
        """
        workspace.announce(self)
        return TraceBlock(Recording(self._setup, has_body=True))

    def debug(self, /, *args: Any, **kwargs: Any) -> Debugger:
        """Start a call and pause it after step 0. Other cells can run meanwhile.

        >>> dbg = scope.debug(ids)

        Args:
            *args: The model's positional arguments. They are moved to its device. NumPy arrays
                become tensors only if the call fails with them. An "hf:" model also takes a text,
                an image or a sound, or a list of them.
            **kwargs: Its keyword arguments, likewise.

        Returns:
            The debugger that holds the paused call.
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
        gradients: bool = False,
    ) -> Trace:
        """Run the model several times to find silent bugs: an output that is not deterministic,
        samples that affect each other, positions that see the future, padding or a KV cache that
        changes the result, and a wrong custom backward.

        Padding is probed if the call has an attention mask, and the cache if the model takes one.
        The model and the random generators are left as they were, and hooks do not fire.

        >>> scope.probe(ids, causal_axis=1).findings

        Args:
            *args: The model's positional arguments.
            kwargs: Its keyword arguments, as a dict.
            batch_axis: The inputs' axis of samples, which must not affect each other. None skips
                that experiment.
            causal_axis: The inputs' axis of positions, none of which may depend on a later one.
                None skips that experiment.
            gradients: Whether to check each custom autograd function by finite differences.

        Returns:
            The trace of the first run, whose findings name the first step that goes wrong. Its
            `notes` say which experiments were made.
        """
        workspace.announce(self)
        prepared = self._setup.prepared(args, dict(kwargs or {}))
        options = ProbeOptions(batch_axis, causal_axis, gradients)
        return workspace.announce(Trace(probe(*prepared, options)))

    def profile(
        self,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        backward: bool = False,
        loss: Callable[[Any], torch.Tensor] | None = None,
        repeats: int | None = None,
    ) -> Profile:
        """Measure where a call's time, FLOPs and memory go: by module, by line and by step.

        The call is warmed up and made many times. The model, its gradients, the inputs and the
        random generators are left as they were, and hooks do not fire.

        >>> scope.profile(ids, backward=True).modules

        Args:
            *args: The model's positional arguments, as for `run`.
            kwargs: Its keyword arguments, as a dict.
            backward: Whether to profile a backward pass too. It starts from the output's own
                loss, or else from the sum of the outputs.
            loss: Makes one number of the output, for the backward pass to start from. It implies
                `backward`.
            repeats: How many times to take each timing. By default 3 to 9, as time allows.

        Returns:
            The profile.

        Raises:
            UsageError: An option is wrong.
            ReplayError: The call cannot be repeated, as when it uses up a generator object.
            Exception: The model's own, if it crashes. `run` explains it.
        """
        options = profile_options(kwargs, backward, loss, repeats)
        workspace.announce(self)
        prepared = self._setup.prepared(args, dict(kwargs or {}))
        return workspace.announce(Profile(profile(*prepared, options)))

    def watch(
        self,
        directory: str | os.PathLike[str] | None = None,
        stop: bool = True,
        keep_batch: bool = False,
        show: bool = True,
    ) -> Watch:
        """Wrap a training loop, and say why it fails or does not learn.

        >>> with scope.watch("failures") as watch:
        ...     train(model)

        Args:
            directory: Where to save the trace of the iteration that fails. None saves nothing.
            stop: Whether a NaN or inf in the loss or a gradient raises `NonFiniteError`, before
                it reaches the weights. Otherwise it is a warning, and the loop goes on.
            keep_batch: Whether the trace of a failure keeps its batch, and so its file too.
            show: Whether a notebook shows the watch under the cell, as it runs.

        Returns:
            The watch: a context manager that can be entered once.
        """
        workspace.announce(self)
        return Watch(self._setup, directory, stop, keep_batch, show)

    def __repr__(self) -> str:
        return scope_report(self._setup).text()

    def _repr_html_(self) -> str:
        return scope_report(self._setup).html()

    def _onnx(self, member: str, advice: str) -> "OnnxFile":
        loaded = self._setup.loaded
        if loaded.onnx is None:
            raise NotApplicableError(
                f"scope.{member} is for ONNX files, and {loaded.name} is not one. {advice}"
            )
        return loaded.onnx

    def _handle(self, hook: Hook) -> Handle:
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

    >>> scope = ts.load("hf:distilbert/distilgpt2", device="auto")

    Args:
        model: A callable, an exported program, a file's path, an ONNX `ModelProto` or its
            bytes, or "hf:" and the name of a Hugging Face model.
        device: Where to run it, such as "cuda:1", "meta", or "auto" for the accelerator if there
            is one. Your own module never moves: if `device` or `dtype` differs, a copy does.
        dtype: The floating dtype to run it in, or its name. Floating inputs are cast to it.
        stats: Whether to take the statistics of each step. False is faster.
        trust: Whether to allow files that can run code: TorchScript, pickles, a `.pt2` with more
            than torch's own ops, and a Hugging Face model's own code.

    Returns:
        A scope, through which the model is hooked and run.

    Raises:
        LoadError: It cannot be loaded, or not onto that device or dtype, or it needs `trust`.
    """
    loaded = load_source(model, device, dtype, trust)
    origin = Origin(model, loaded.is_copy, trust)
    return workspace.announce(Scope(Setup(loaded, stats, origin=origin)))


def trace(model: Source, /, *args: Any, **kwargs: Any) -> Trace:
    """Trace one call of a model. It is short for `ts.load(model).run(*args, **kwargs)`.

    >>> ts.trace(model, x).steps

    Args:
        model: Whatever `ts.load` takes without `trust`.
        *args: The model's positional arguments. They are moved to its device. NumPy arrays
            become tensors only if the call fails with them. An "hf:" model also takes a text,
            an image or a sound, or a list of them.
        **kwargs: Its keyword arguments, likewise.

    Returns:
        The trace. If the model raises, the trace keeps the error and explains it.

    Raises:
        LoadError: The model cannot be loaded.
    """
    return traced_call(Setup(load_untrusted(model), origin=Origin(model)), (args, kwargs), Trace)


def setup_of(scope: Scope) -> Setup:
    """The engine's side of a scope."""
    return scope._setup  # noqa: SLF001

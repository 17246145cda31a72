"""Makes a graph that dynamo captured return the tensors inside it too."""

import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor

Function = Callable[..., Any]

_CONSTANT = 0.1  # any rounding changes it
_USUAL_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Tap:
    """A tensor that a node of a graph makes.

    Attributes:
        function: What the node calls, or the name of the attribute that it reads.
        modules: The ids of the modules that were running, the outermost first.
        source: The node's line, the same in each layer of a kind.
        leaves_module: It is read outside the innermost module.
    """

    function: Function | str
    modules: tuple[int, ...]
    source: str
    leaves_module: bool


Tapped = tuple[Tap, torch.Tensor | None]  # None if it was not wanted


def compile_with_taps(
    wanted: Callable[[Tap], bool],
    show: Callable[[list[Tapped]], None],
    backend: Function,
    graph: fx.GraphModule,
    inputs: list[Any],
) -> Function:
    """The graph as `backend` compiles it, which also hands its tensors to `show` at each call.

    Two controls are returned too: an input, which no op makes, and a constant, which needs no
    input. A backend that changes both does so on the way out, so the inner tensors are not shown.
    """
    end = graph.graph.output_node()
    outputs: list[Any] = list(end.args[0])  # type: ignore[arg-type]
    count, taps = len(outputs), list[tuple[Tap, int | None]]()
    for node in list(graph.graph.nodes):
        with graph.graph.inserting_before(node.next):
            for tap, made, position in _tensors_of(node):
                if made in outputs[:count] and not made.users.keys() - {end}:
                    taps.append((tap, outputs.index(made)))
                elif wanted(tap):
                    taps.append((tap, len(outputs)))
                    outputs.append(_copy_of(made, position))
                else:
                    taps.append((tap, None))
    control = next((at for at, x in enumerate(inputs) if outputs[count:] and _is_plain(x)), None)
    if control is not None:
        given = graph.graph.find_nodes(op="placeholder")[control]
        with graph.graph.inserting_before(end):
            outputs += [given, graph.graph.call_function(torch.full_like, (given, _CONSTANT))]
        outputs[-1].meta["example_value"] = _example(given)
    end.args = (tuple(outputs),)
    graph.recompile()
    compiled = backend(graph, inputs)

    def run(*args: Any) -> Any:
        results, outer = compiled(*args), _running_modules(sys._getframe())
        is_intact = control is None or _has_a_control(args[control], *results[-2:])
        values = dict[int | None, torch.Tensor | None](
            enumerate(map(_kept, results if is_intact else results[:count]))
        )
        show([(replace(x, modules=outer + x.modules), values.get(at)) for x, at in taps])
        return results[:count]

    return run


def _tensors_of(node: fx.Node) -> Iterator[tuple[Tap, fx.Node, int | None]]:
    """With the node that has each, and its position if that node gives several."""
    if not node.op.startswith("call_"):
        return
    function: Any = node.target
    first = node.args[0] if node.args else None
    if function is operator.getitem and isinstance(_example(first), tuple | list):
        return
    made: Any = first if function is operator.setitem else node
    if node.op == "call_method":
        function = getattr(torch.Tensor, function, function)
    elif function is getattr:
        function = node.args[1]
    stack = _module_stack(node)
    leaves = any(x.op == "output" or _module_stack(x)[: len(stack)] != stack for x in node.users)
    ids = tuple(int(x) for key in stack if (x := key.partition("@")[0]).isdecimal())
    tap = Tap(function, ids, (node.stack_trace or "").rpartition('  File "')[2], leaves)
    example = _example(made)
    for position, x in (
        enumerate(example) if isinstance(example, tuple | list) else [(None, example)]
    ):
        # What `vmap` or `grad` has wrapped is no fake tensor, and cannot leave the graph.
        if isinstance(x, FakeTensor) and x.layout is torch.strided and not x.is_nested:
            yield tap, made, position


def _copy_of(node: fx.Node, position: int | None) -> fx.Node:
    """A later node may write to the tensor itself."""
    graph, example = node.graph, _example(node)
    if position is not None:
        node, example = graph.call_function(operator.getitem, (node, position)), example[position]
        node.meta["example_value"] = example
    for method in ("detach", "clone"):
        node = graph.call_method(method, (node,))
        node.meta["example_value"] = example
    return node


def _is_plain(given: Any) -> bool:
    is_plain = type(given) in (torch.Tensor, torch.nn.Parameter) and not given.is_nested
    return is_plain and given.layout is torch.strided and given.dtype in _USUAL_FLOATS


def _has_a_control(given: torch.Tensor, *results: object) -> bool:
    expected = given, torch.full_like(given, _CONSTANT)
    pairs = zip(map(_kept, expected), map(_kept, results), strict=False)
    return any(x is not None and y is not None and torch.equal(x, y) for x, y in pairs)


def _kept(result: object) -> torch.Tensor | None:
    """The model may write to an output, and CUDA graphs reuse the memory of all results."""
    return result.detach().to("cpu", copy=True) if isinstance(result, torch.Tensor) else None


def _example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _module_stack(node: fx.Node) -> list[str]:
    """A module's key is its id, with `@2` for its third call."""
    return list(node.meta.get("nn_module_stack") or ())


def _running_modules(frame: FrameType | None) -> tuple[int, ...]:
    ids = []
    while frame is not None:
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            ids.append(id(frame.f_locals["self"]))
        frame = frame.f_back
    return tuple(reversed(ids))

"""Reads the live autograd graph of a failed backward pass. A trace and a watch each know its past
in their own way, which a `GraphHistory` hides."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.gradients import BACKWARD_ERROR
from tensorscope.checks.located import finding
from tensorscope.checks.silent.producers import line_of
from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Cause, Finding, Link
from tensorscope.record.notation import listed, shape_text, shortened
from tensorscope.record.steps import NOWHERE, Site
from tensorscope.torch_compat.internals import autograd_number, no_torch_function, storage_key
from tensorscope.torch_compat.saved_values import FREED, OVERWRITTEN, Staleness, staleness
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.nodes import Node, is_leaf_node
from tensorscope.tracing.source import expression, place

GRAPH_REUSED = define(
    "graph-reused", "A backward pass meets a graph that an earlier one has already used."
)

_MAX_EDGES = 32


class Pass(NamedTuple):
    """The line of a backward pass, and that which computed its loss."""

    site: Site
    loss: Site

    def repeats(self, other: "Pass") -> bool:
        """Whether the loop has come round to the same pass again."""
        return all(line_of(x) == line_of(y) for x, y in zip(self, other, strict=True))

    @property
    def function(self) -> str:
        node = expression(self.site)
        callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        return "autograd.grad" if callee.rpartition(".")[2] == "grad" else "backward"


class Edge(NamedTuple):
    """A tensor in the graph: the node that made it, and one that read it, or None for the loss."""

    maker: Node
    reader: Node | None


class GraphHistory(Protocol):
    """What is known of the nodes in a graph. A `Link` says where something happened."""

    names: Names

    def earlier_pass(self, node: Node) -> Pass | None:
        """The latest backward pass that went through it."""

    def made_at(self, node: Node) -> Link | None: ...

    def name_of(self, edge: Edge) -> str:
        """What the reader's line calls the tensor; empty if that is unknown."""

    def writer(self, node: Node, tensor: torch.Tensor) -> Link | None:
        """What has written to a tensor since this node saved it."""


def explain_stale_graph(
    error: BaseException, losses: Sequence[torch.Tensor], site: Site, history: GraphHistory
) -> Finding | None:
    """The tensor that carried an old graph into this pass, or the write that spoiled its own.

    Args:
        error: What the backward pass raised.
        losses: What it was given to differentiate.
        site: Its line.
        history: Of the graph's nodes.

    Returns:
        None for any other error, and if the graph does not show the cause.
    """
    message = message_of(error)
    if FREED not in message and OVERWRITTEN not in message:
        return None
    with no_torch_function():
        if not (roots := [x.grad_fn for x in losses if x.grad_fn is not None]):
            return None
        loss = history.made_at(roots[0])
        current = Pass(site, loss.site if loss else NOWHERE)
        stale = {node: staleness(node) for node in _graph(roots)}
        if FREED in message:
            return _reused(_carriers(roots, history, stale, True), current, history, None)
        write = _overwrite(stale, history)
        carriers = _carriers(roots, history, stale, False)
        repeated = {edge: x for edge, x in carriers.items() if x.repeats(current)}
        if repeated and (write is None or write.parameter):  # then only the graph's age is wrong
            return _reused(repeated, current, history, write)
        return write and _overwritten(write, bool(carriers), history)


class _Overwrite(NamedTuple):
    node: Node
    tensor: torch.Tensor
    parameter: str
    writer: Link

    @property
    def text(self) -> str:
        what = f"`{self.parameter}`" if self.parameter else "a tensor"
        shape = "" if self.parameter else f" of shape {shape_text(self.tensor.shape)}"
        return f"{_phrase(self.writer)} overwrote {what}{shape}"


def _graph(roots: Sequence[Node]) -> list[Node]:
    """Every node from these on, but for those of the leaves."""
    nodes, seen = list(roots), set(roots)
    for node in nodes:  # grows as it goes
        new = [x for x in _following(node) if x not in seen]
        seen.update(new)
        nodes += new
    return nodes


def _following(node: Node) -> Iterator[Node]:
    nodes = dict.fromkeys(x for x, _ in node.next_functions)
    return (x for x in nodes if x is not None and not is_leaf_node(x))


def _carriers(
    roots: Sequence[Node], history: GraphHistory, stale: dict[Node, Staleness], freed: bool
) -> dict[Edge, Pass]:
    """The tensors at which this pass enters the graph of an earlier one, the first read first."""
    found: dict[Edge, Pass] = {}
    edges, seen = [Edge(x, None) for x in roots], set(roots)
    for edge in edges:  # grows as it goes
        if (earlier := history.earlier_pass(edge.maker)) is not None:
            found[edge] = earlier
        elif edge.reader is None or edge.maker not in seen:
            seen.add(edge.maker)
            edges += [Edge(x, edge.maker) for x in _following(edge.maker)]
    ordered = sorted(found, key=lambda x: -1 if x.reader is None else autograd_number(x.reader))
    return {
        edge: found[edge]
        for edge in ordered[:_MAX_EDGES]
        if any(stale[x].is_freed if freed else stale[x].overwritten for x in _graph([edge.maker]))
    }


def _overwrite(stale: dict[Node, Staleness], history: GraphHistory) -> _Overwrite | None:
    """Autograd runs the youngest node first, so that one raised."""
    if (
        node := max((x for x in stale if stale[x].overwritten), key=autograd_number, default=None)
    ) is None:
        return None
    parameters = {storage_key(x): name for name, x in history.names.parameters()}
    for tensor in stale[node].overwritten:
        if (writer := history.writer(node, tensor)) is not None:
            return _Overwrite(node, tensor, parameters.get(storage_key(tensor), ""), writer)
    return None


def _overwritten(write: _Overwrite, is_retained: bool, history: GraphHistory) -> Finding:
    details = f"{write.text}, which the forward pass had saved for this backward pass."
    if not write.parameter:
        hint = f"Use the out-of-place form of `{write.writer.op}`, or clone first."
    else:
        hint = (
            "Run that forward pass again after the update, or finish every backward pass that "
            "needs the old weights before it."
        )
        details += " An earlier pass had retained that graph." * is_retained
    chain = (replace(write.writer, effect="Overwrote it"),)
    text = f"A tensor that it saved was overwritten at {_phrase(write.writer)}."
    found = finding(BACKWARD_ERROR(details), cause=Cause(text, write.writer.step, "", chain, hint))
    found = _placed(found, history.made_at(write.node))
    if write.parameter and found.step is None:  # a watch knows only the outermost call
        return replace(found, module=write.parameter.rpartition(".")[0])
    return found


def _reused(
    carriers: dict[Edge, Pass], current: Pass, history: GraphHistory, write: _Overwrite | None
) -> Finding | None:
    if not carriers:
        return None
    edge, earlier = next(iter(carriers.items()))
    maker = history.made_at(edge.maker)
    reader = None if edge.reader is None else history.made_at(edge.reader)
    together = (x for x in carriers if x.reader is not None and history.made_at(x.reader) == reader)
    names = list(dict.fromkeys(filter(None, map(history.name_of, [edge, *together]))))
    unnamed = "The loss" if edge.reader is None else "A tensor that is read here"
    subject = listed((f"`{x}`" for x in names), most=3) or unnamed
    repeats, is_retained = earlier.repeats(current), write is not None
    which = f"the `{earlier.function}` at {place(earlier.site)}"
    which = which if earlier.site.file else "a `backward`"
    details = f"{subject} still {'have' if len(names) > 1 else 'has'} the graph that {which} "
    details += "went through" if is_retained else "freed"
    details += " in an earlier iteration." if repeats else "."
    if write is not None:
        details += f" It was retained, but since then {write.text}, which it had saved."
    name = names[0] if len(names) == 1 and _is_variable(names[0]) else ""
    if edge.reader is None:
        hint = "Compute the loss again for each backward pass."
    elif repeats and reader is not None and _comes_round(edge, reader, history):
        example = f", as in `{name} = {name}.detach()`" if name else ""
        hint = f"Carry only values into the next iteration: detach after each pass{example}."
    elif repeats:
        hint = (
            "If gradients are meant to flow through it, compute it again in each iteration. If it "
            "is meant as a constant, detach it."
        )
    elif earlier.function == "autograd.grad":
        hint = (
            "Give it `create_graph=True` if its gradient goes into the loss, as in a penalty, and "
            "otherwise `retain_graph=True`."
        )
    else:
        hint = (
            "If only one loss is meant to train what made it, detach it for the other. If both "
            "are, add them up and call `backward` once."
        )
    if maker is None:
        cause = Cause(f"It was made by `{edge.maker.name()}`, outside the traced calls.")
    else:
        chain = (replace(maker, effect="Made it, with its graph"),)
        cause = Cause(f"It came from {_phrase(maker)}.", maker.step, "", chain)
    found = finding(GRAPH_REUSED(details, hint=hint), cause=cause)
    return _placed(found, reader) if reader else replace(found, op="backward", site=current.site)


def _comes_round(edge: Edge, reader: Link, history: GraphHistory) -> bool:
    """Whether the line that reads it had a part in making it, as for a recurrent state."""
    makers = map(history.made_at, _graph([edge.maker]))
    return any(x is not None and line_of(x.site) == line_of(reader.site) for x in makers)


def _is_variable(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _placed(found: Finding, link: Link | None) -> Finding:
    if link is None:
        return replace(found, op="backward")
    return replace(found, step=link.step, op=link.op, module=link.module, site=link.site)


def _phrase(link: Link) -> str:
    """As in: `optimizer.step()` (train.py:21)."""
    node = expression(link.site)
    text = link.op if node is None else shortened(ast.unparse(node), 60).replace("`", "'")
    return f"`{text or 'the call'}`" + (f" ({place(link.site)})" if link.site.file else "")

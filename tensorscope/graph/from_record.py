"""The graph of a run: a node per step and a cluster per module call."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensorscope.codegen.names import graph_names
from tensorscope.graph.attributes import attributes_of
from tensorscope.graph.stored import attachment_of
from tensorscope.record.collector import collector_paused
from tensorscope.record.graph import Attachment, Cluster, Node, Port, Structure
from tensorscope.record.memory import memory_of
from tensorscope.record.notation import dtype_text, shortened
from tensorscope.record.steps import ModuleCall, Record, Site, Step, Value
from tensorscope.tracing.source import leading, line_text, place


@dataclass(frozen=True)
class RunGraph:
    """The graph of a run, and where its calls failed."""

    structure: Structure  # its node n is step n
    failed: Mapping[str, str]  # the cluster of each module's last call that did not return


@collector_paused()
def run_graph(name: str, record: Record, parameters: Sequence[Attachment]) -> RunGraph:
    """Names depend only on what came earlier, so they hold while a debugger adds steps."""
    builder = _RunGraphBuilder(record, parameters)
    for step in record.steps:
        builder.add(step)
    clusters = tuple(map(builder.cluster, builder.calls))
    # A result is one value, and the last writer has the last word on it.
    outputs = tuple(port for value in record.results for port in builder.reads([value])[0][-1:])
    inputs = tuple(builder.inputs.values())
    structure = Structure(name, tuple(builder.nodes), clusters, inputs, outputs, tuple(parameters))
    return RunGraph(structure, {x.path: name for x, name in builder.calls.items() if x.failed})


class _RunGraphBuilder:
    def __init__(self, record: Record, parameters: Sequence[Attachment]) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[Value, Port] = {}
        self._unique = graph_names([""]).claim
        calls = record.calls
        if calls and _is_whole_run(calls[0], record):
            calls = calls[1:]
        self.calls = {call: self._unique(call.path or call.kind) for call in calls}
        self._parameters = {x.name: x for x in parameters}
        self._stored: dict[Value, Attachment] = {}
        self._originals: dict[Value, Value] = {}
        self._places: dict[tuple[str, int, str, int], dict[str, str]] = {}

    def add(self, step: Step) -> None:
        cluster = self._cluster_name(step.call)
        name = self._unique(f"{cluster}:{step.op}")
        inputs, tensors = self.reads(step.operands)
        outputs = tuple(
            _port(self._unique(f"{name}[{position}]") if position else name, value)
            for position, value in enumerate(step.outputs)
        )
        self.nodes.append(
            Node(
                name,
                step.op,
                cluster,
                inputs,
                outputs,
                attributes_of(step),
                tensors,
                metadata=self._place(step.site),
                step=step.index,
                seconds=None if step.failed else step.seconds,
                stats=step.outputs[0].stats if step.outputs else None,
                memory=memory_of(step),
            )
        )

    def cluster(self, call: ModuleCall) -> Cluster:
        inputs: tuple[str, ...] = ()
        if call.failed and call.start == call.stop:
            inputs, _ = self.reads(call.operands)
        step = call.output.step if call.output else None
        parent = self._cluster_name(call.parent)
        return Cluster(self.calls[call], call.path, call.kind, parent, step, inputs)

    def reads(self, values: Iterable[Value]) -> tuple[tuple[str, ...], tuple[Attachment, ...]]:
        """The ports and stored tensors behind some operands.

        After a write through another view, a tensor depends on its producer and the last writer.
        """
        ports: list[str] = []
        stored: list[Attachment] = []
        for value in values:
            while value.replaced_at and value.before is not None:
                value = value.before
            original = self._original(value)
            if original.step is not None:
                ports += self._made(original)
            elif original.origin == "input":
                ports.append(self._input(original))
            else:
                stored.append(self._attachment(original))
            if value is not original:
                ports += self._made(value)
        return tuple(ports), tuple(stored)

    def _original(self, value: Value) -> Value:
        """What it was before every write. Remembered, as a cache is written to very often."""
        if value.before is None:
            return value
        version = value
        while version.before is not None:
            version = self._originals.get(version, version.before)
        self._originals[value] = version
        return version

    def _made(self, value: Value) -> list[str]:
        if value.step is None or value.step >= len(self.nodes):
            return []
        position = value.position or 0
        return [port.name for port in self.nodes[value.step].outputs[position : position + 1]]

    def _input(self, value: Value) -> str:
        if value not in self.inputs:
            self.inputs[value] = _port(self._unique(value.name or "input"), value)
        return self.inputs[value].name

    def _attachment(self, value: Value) -> Attachment:
        if value not in self._stored:
            category = value.origin or "constant"
            self._stored[value] = self._parameters.get(value.name) or attachment_of(
                value, value.name or self._unique(category), category
            )
        return self._stored[value]

    def _cluster_name(self, call: ModuleCall | None) -> str:
        while call is not None and call not in self.calls:
            call = call.parent
        return "" if call is None else self.calls[call]

    def _place(self, site: Site) -> dict[str, str]:
        key = (site.file, site.line, site.own.file, site.own.line)
        if key not in self._places:
            facts = {"source": place(site), "code": shortened(line_text(leading(site)), 200)}
            self._places[key] = {name: text for name, text in facts.items() if text}
        return self._places[key]


def _is_whole_run(call: ModuleCall, record: Record) -> bool:
    """Such a call of the root is the graph itself, not a cluster in it."""
    alone = not any(other.path == "" for other in record.calls[1:])
    return alone and not call.path and call.start == 0 and call.stop in (None, len(record.steps))


def _port(name: str, value: Value) -> Port:
    return Port(name, None if value.shape is None else tuple(value.shape), dtype_text(value.dtype))

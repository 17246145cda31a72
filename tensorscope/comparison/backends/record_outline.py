"""The outline of a traced run."""

from collections.abc import Callable, Mapping

import torch

from tensorscope.comparison.op_kinds import family, only_moves
from tensorscope.comparison.outline import (
    Activation,
    Operation,
    OutlineCall,
    RunOutline,
    UsedWeight,
)
from tensorscope.graph.from_record import run_graph
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.graph import Node
from tensorscope.record.op_traits import UNINITIALISED
from tensorscope.record.steps import ModuleCall, Record, Step, Value

_PRODUCTS = ("linear", "matmul", "baddbmm", "einsum", "scaleddotproductattention")
_CUDNN = ("conv", "convtranspose", "lstm", "gru", "rnntanh", "rnnrelu")


class RecordOutline:
    """A record's outline, and which of its parts stands for each value and call of the record."""

    def __init__(
        self, name: str, record: Record, stored: Mapping[Value, Callable[[], torch.Tensor]]
    ) -> None:
        self.run = RunOutline(name, run_graph(name, record, ()).structure)
        self._activations: dict[Value, Activation] = {}
        self._calls: dict[ModuleCall | None, OutlineCall] = {}
        self._weights = {
            value: UsedWeight(value.name, tuple(value.shape or ()), value.dtype, read)
            for value, read in stored.items()
        }
        self._uninitialised: set[Activation] = set()
        for call in record.calls:
            parent = self.call(call.parent)
            self._calls[call] = OutlineCall(call.path, call.kind, parent, bool(call.training))
            self.run.calls.append(self._calls[call])
        for step, node in zip(record.steps, self.run.structure.nodes, strict=True):
            self._add(step, node)

    def call(self, call: ModuleCall | None) -> OutlineCall:
        return self._calls.get(call, self.run.root)  # a traced function is the root

    def activation(self, value: Value) -> Activation:
        while value.replaced_at and value.before is not None:
            value = value.before
        known = self._activations
        if value not in known:
            stats = None if value.shape is None else value.stats
            known[value] = Activation(tuple(value.shape or ()), value.dtype, stats)
            if value.step is not None and value.step < len(self.run.operations):
                producer = known[value].producer = self.run.operations[value.step]
                producer.outputs.append(known[value])
                if value.before in known:  # it was written to through another view
                    producer.inputs.append(known[value.before])
                    known[value.before].consumers.append(producer)
        return known[value]

    def _add(self, step: Step, node: Node) -> None:
        weights = [self._weights[x] for x in step.operands if x in self._weights]
        inputs = [self.activation(x) for x in step.operands if x not in self._weights]
        operation = Operation(step.index, node, self.call(step.call), step.site, inputs, weights)
        operation.is_custom = isinstance(step, FunctionStep) and not step.is_kernel
        operation.tensor_cores = _may_use_tf32(step)
        self.run.add(operation)
        outputs = [self.activation(value) for value in step.outputs]
        # Until an `empty` tensor is full, two runs differ in whatever their memory held.
        passes_on = only_moves(operation) or step.op == "setitem"
        if step.op in UNINITIALISED or (passes_on and inputs and inputs[0] in self._uninitialised):
            self._uninitialised.update(outputs)
            for output in outputs:
                output.stats = None


def _may_use_tf32(step: Step) -> bool:
    if not step.outputs or step.outputs[0].device.type != "cuda":
        return False
    if family(step.op) in _CUDNN:
        return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]
    return family(step.op) in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32"

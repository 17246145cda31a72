"""One node in each form that files give it, since each form can take a path of its own."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tests.onnx.conformance import as_torch, assert_same, generate, run
from tests.onnx.oracle import Const, check_model, one_node


def forms(op_type, *inputs, **options):
    """With the later inputs fed or constant, and with fixed sizes, named sizes or no rank."""
    constants = [x if x is None else Const(x) for x in inputs[1:]]
    for later in (inputs[1:], constants) if constants else ((),):
        for known in "sizes", "rank", "nothing":
            model, feeds = one_node(op_type, *inputs[:1], *later, **options)
            for value in model.graph.input:
                if known == "nothing":
                    value.type.tensor_type.ClearField("shape")
                elif known == "rank":
                    for axis, size in enumerate(value.type.tensor_type.shape.dim):
                        size.dim_param = f"{value.name}_{axis}"
            yield model, feeds


def agree(op_type, *inputs, **options):
    """Every form gives what onnxruntime gives."""
    for model, feeds in forms(op_type, *inputs, **options):
        check_model(model, feeds)


def agree_with_reference(op_type, *inputs, **options):
    """The same against onnx's own evaluator, where onnxruntime has no kernel."""
    model, feeds = one_node(op_type, *inputs, **options)
    gives(ReferenceEvaluator(model).run(None, feeds), op_type, *inputs, **options)


def gives(expected, op_type, *inputs, **options):
    for model, feeds in forms(op_type, *inputs, **options):
        actual = run(generate(model).module, *as_torch(list(feeds.values())))
        assert_same(actual, as_torch(expected), 1e-5, 0)


def written(op_type, *inputs, **options):
    """The code for a node whose later inputs are constants."""
    model, _ = one_node(op_type, inputs[0], *map(Const, inputs[1:]), **options)
    return generate(model).source


def ints(*numbers):
    return np.array(numbers, np.int64)


def tensor(*numbers, dtype):
    return onnx.numpy_helper.from_array(np.array(numbers, dtype))

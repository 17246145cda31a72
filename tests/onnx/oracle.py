"""Builds small models and holds the generated code against onnxruntime."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests.onnx.conformance import as_torch, assert_same, generate, run


@dataclass(frozen=True)
class Const:
    """An input of `one_node` that is an initializer."""

    data: object


def one_node(op_type, *inputs, opset=21, outputs=1, domain="", **attributes):
    """A model and its feeds. An input is an array, a `Const`, or None if it is absent."""
    names = ["" if data is None else f"x{index}" for index, data in enumerate(inputs)]
    feeds, weights = {}, []
    for name, data in zip(names, inputs, strict=True):
        if isinstance(data, Const):
            weights.append(numpy_helper.from_array(np.asarray(data.data), name))
        elif data is not None:
            feeds[name] = np.asarray(data)
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "node", domain=domain, **attributes)],
        "graph",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        weights,
    )
    imports = [helper.make_opsetid(*pair) for pair in {"": 21, domain: opset}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def runtime_session(source, optimised=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options)


def check_model(model, feeds, rtol=1e-4, atol=1e-5):
    """Assert that the outputs are onnxruntime's. Returns what was generated."""
    session = runtime_session(model.SerializeToString())
    generated = generate(model)
    inputs = {generated.listing.inputs[name]: as_torch(data) for name, data in feeds.items()}
    assert_same(run(generated.module, **inputs), as_torch(session.run(None, feeds)), rtol, atol)
    return generated


def check_node(op_type, *inputs, rtol=1e-4, atol=1e-5, **options):
    """`check_model` for `one_node`."""
    return check_model(*one_node(op_type, *inputs, **options), rtol, atol)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)

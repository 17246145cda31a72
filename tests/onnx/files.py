"""Small ONNX files, written by hand."""

import onnx
from onnx import TensorProto, helper


def value(name, shape=(2,), dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def node(op, inputs="x", outputs="y", **options):
    return helper.make_node(op, inputs.split(), outputs.split(), **options)


def graph(nodes, inputs=None, outputs="y", **options):
    inputs = [value("x")] if inputs is None else inputs
    untyped = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    return helper.make_graph(nodes, "main", inputs, untyped, **options)


def opsets(version=21):
    return [helper.make_opsetid("", version), helper.make_opsetid("local", 1)]


def function(name, nodes, **options):
    return helper.make_function("local", name, ["x"], ["y"], nodes, opsets(), **options)


def doubling(levels):
    """Functions f0 to f<levels>, where each calls the one before it twice."""
    calls = (
        [node(f"f{i}", "x", "t", domain="local"), node(f"f{i}", "t", "y", domain="local")]
        for i in range(levels)
    )
    return [function(f"f{i}", body) for i, body in enumerate([[node("Relu")], *calls])]


def model(main, functions=(), opset=21):
    return helper.make_model(main, opset_imports=opsets(opset), functions=functions, ir_version=10)


def write(folder, main, **options):
    path = folder / "model.onnx"
    path.write_bytes(model(main, **options).SerializeToString())
    return path


def external(name, location, shape=(2,), offset=0, dtype=TensorProto.FLOAT):
    tensor = TensorProto(name=name, data_type=dtype, dims=shape, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=str(location))
    tensor.external_data.add(key="offset", value=str(offset))
    return tensor


def with_weights(folder, *tensors, **options):
    return write(folder, graph([node("Add", "x w")], initializer=tensors, **options))

"""Converts a model by way of files, and loads what was written."""

import io
import runpy
import tempfile
import warnings
from pathlib import Path

import onnx
import torch

import tensorscope as ts
from tests.onnx.conformance import as_torch, assert_same, run, saved
from tests.onnx.oracle import runtime_session


def converted(model):
    """A `Model()` and its source, for a proto or its bytes."""
    with saved(model) as path, tempfile.TemporaryDirectory() as folder:
        code = ts.convert(path, folder)
        return runpy.run_path(str(code))["Model"](), Path(code).read_text(encoding="utf-8")


def checked(model, *feeds, tolerance=2e-5):
    """`converted`, after holding it against onnxruntime on each list of inputs."""
    # Its fusions take some look-alikes for the real pattern.
    session = runtime_session(model.SerializeToString(), optimised=False)
    module, source = converted(model)
    for inputs in feeds:
        named = {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)}
        assert_same(
            run(module, *as_torch(inputs)), as_torch(session.run(None, named)), 1e-4, tolerance
        )
    return module, source


def parse(text, opset=21, **weights):
    """A model in ONNX's text form. A double underscore in a weight's name stands for a dot."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name.replace("__", ".")))
    for node in model.graph.node:
        node.input[:] = [x.replace("__", ".") for x in node.input]
    return model


def exported(module, x, *, dynamo=False, axes=(0,), **options):
    """`module` through one of torch's exporters, with these axes of its input left open."""
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)
            program = torch.onnx.export(module, (x,), dynamic_shapes=shapes, verbose=False)
            return program.model_proto
        file, names = io.BytesIO(), {"x": {axis: f"axis{axis}" for axis in axes}}
        torch.onnx.export(
            module, (x,), file, dynamo=False, input_names=["x"], dynamic_axes=names, **options
        )
    return onnx.load_from_string(file.getvalue())

"""Ruins one layer of an int8 file at a time, and counts how often `ts.compare` names it.

onnxruntime's quantiser makes the files. A layer is ruined by rounding its weights again, with the
scale that an outlier would have set. It counts if the output's error grows by half, which is
measured with onnxruntime alone. If the layers' errors are independent, it then does the most harm.

Copies that are only fused or converted to float16 must agree. `planted_faults` runs this.
"""

import copy
import logging
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model
from torch import nn

import tensorscope as ts

GROWTH = 1.5  # of the output's error; above the square root of 2
OUTLIERS = (24, 48, 96)  # times the largest weight
FORMS = ("static", "static, flat", "QOperator", "dynamic", "dynamic, flat")


@dataclass(frozen=True)
class Trial:
    node: str
    growth: float
    named: str | None
    is_right: bool
    seconds: float


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, feeds: dict[str, np.ndarray]) -> None:
        self.batches = iter([feeds])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.batches, None)


def flattened(proto: onnx.ModelProto) -> onnx.ModelProto:
    """With numbers for names, as converters from other frameworks leave a file."""
    proto, numbers = copy.deepcopy(proto), {"": ""}
    graph = proto.graph
    del graph.value_info[:]
    for named in (*graph.input, *graph.initializer, *graph.output):
        named.name = numbers.setdefault(named.name, f"v{len(numbers)}")
    for index, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{index}"
        del node.metadata_props[:]
        for names in (node.input, node.output):
            names[:] = [numbers.setdefault(x, f"v{len(numbers)}") for x in names]
    return proto


def quantised(source: Path, form: str, x: torch.Tensor, path: Path) -> Path:
    """With 7-bit or unsigned weights, whose sums overflow on no processor."""
    graph = onnx.load(source).graph
    has_convolutions = any(node.op_type == "Conv" for node in graph.node)
    if form.startswith("dynamic"):
        options = {"per_channel": True, "reduce_range": True}
        unsigned = {"weight_type": quantization.QuantType.QUInt8}  # ConvInteger has one scale
        quantization.quantize_dynamic(source, path, **unsigned if has_convolutions else options)
        return path
    quantization.quantize_static(
        source,
        path,
        OneBatch({graph.input[0].name: x.numpy()}),
        quantization.QuantFormat["QOperator" if form == "QOperator" else "QDQ"],
        op_types_to_quantize=None if has_convolutions else ["MatMul"],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    return path


def ruin(proto: onnx.ModelProto, layer: onnx.NodeProto, outlier: int) -> dict[str, np.ndarray]:
    """The tensors that change for a float file's node. An int32 bias has the weights' scale."""
    stored, changed = {x.name: x for x in proto.graph.initializer}, {}
    for name in (x for x in layer.input[1:] if f"{x}_quantized" in stored):
        codes, zero = numpy_helper.to_array(stored[f"{name}_quantized"]), f"{name}_zero_point"
        origin = float(numpy_helper.to_array(stored[zero]).max()) if zero in stored else 0.0
        coarser = np.round((codes - origin) / outlier + origin)
        changed[f"{name}_quantized"] = coarser.astype(codes.dtype)
        for scale in stored.keys() & {f"{name}_scale", f"{name}_quantized_scale"}:
            changed[scale] = np.asarray(numpy_helper.to_array(stored[scale]) * outlier, np.float32)
    return changed


def session_of(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options)


def output_of(path: Path, x: torch.Tensor) -> np.ndarray:
    session = session_of(path)
    return session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]


def with_overridable_weights(proto: onnx.ModelProto) -> onnxruntime.InferenceSession:
    proto = copy.deepcopy(proto)
    for x in proto.graph.initializer:
        if x.name.endswith(("_quantized", "_scale")):
            proto.graph.input.append(
                onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims)
            )
    return session_of(proto.SerializeToString())


def modules_of(model: nn.Module, node: onnx.NodeProto) -> list[str]:
    """The module that the older exporter made the node from, and a batch norm that went into it."""
    written = node.name.split("/")[1:-1]
    names = [name for name, x in model.named_modules() if not list(x.children())]
    words = ".".join(
        x.removeprefix(f"{before}.") for before, x in zip(["", *written], written, strict=False)
    )
    at = names.index(words)
    return names[at : at + (2 if node.op_type == "Conv" else 1)]


def ruined(
    model: nn.Module, x: torch.Tensor, exported: Path, form: str, count: int, seed: int
) -> Iterator[Trial]:
    """Of `count` layers whose ruin shows. The reference is the float file and the model in turn."""
    folder, named = exported.parent, onnx.load(exported)
    source, sound = exported, exported.with_stem(f"{exported.stem} {form}")
    if "flat" in form:
        onnx.save(flattened(named), source := exported.with_stem(f"{exported.stem} flat"))
    if not sound.exists():
        quantised(source, form, x, sound)
    exact, graph = output_of(source, x), onnx.load(source).graph
    proto, feeds = onnx.load(sound), {graph.input[0].name: x.numpy()}
    session = with_overridable_weights(proto)
    baseline = np.linalg.norm(session.run(None, feeds)[0] - exact)
    stored = {x.name for x in graph.initializer}
    layers = [
        (node, original)
        for node, original in zip(graph.node, named.graph.node, strict=True)
        if node.op_type in ("Conv", "MatMul") and node.input[1] in stored
    ]
    draw, done = random.Random(f"{seed} {form}"), 0
    for node, original in draw.sample(layers, len(layers)):
        changed = ruin(proto, node, draw.choice(OUTLIERS))
        growth = float(np.linalg.norm(session.run(None, feeds | changed)[0] - exact) / baseline)
        if growth < GROWTH:
            continue
        faulty = copy.deepcopy(proto)
        for tensor in (y for y in faulty.graph.initializer if y.name in changed):
            tensor.CopyFrom(numpy_helper.from_array(changed[tensor.name], tensor.name))
        onnx.save(faulty, path := folder / "ruined.onnx")
        began, by_node = time.process_time(), done % 2 == 0
        first = ts.compare(source if by_node else model, path, x).first
        said = first and (first.candidate.removesuffix("_quant") if by_node else first.module)
        is_right = said in ([node.name] if by_node else modules_of(model, original))
        yield Trial(node.name, growth, said, is_right, time.process_time() - began)
        if (done := done + 1) == count:
            return


def healthy_copies(model: nn.Module, exported: Path) -> Iterator[tuple[str, Path]]:
    fused, half = (exported.with_stem(f"{exported.stem} {x}") for x in ("fused", "float16"))
    if any(isinstance(x, nn.Conv2d) for x in model.modules()):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(fused)
        onnxruntime.InferenceSession(exported, options)
    else:
        optimize_model(str(exported), "bert", opt_level=0).save_model_to_file(str(fused))
    yield "fused", fused
    onnx.save(convert_float_to_float16(onnx.load(exported), keep_io_types=True), half)
    yield "float16", half


def study(
    model: nn.Module, x: torch.Tensor, exported: Path, count: int, seed: int
) -> Iterator[tuple[str, list[Trial]]]:
    """The trials of each form of file. That of a healthy copy is right if the two agree."""
    logging.disable(logging.WARNING)  # the quantiser's advice
    try:
        for form in FORMS:
            yield f"int8, {form}", list(ruined(model, x, exported, form, count, seed))
        for form, path in healthy_copies(model, exported):
            trials = []
            for reference in (exported, model):
                began, diff = time.process_time(), ts.compare(reference, path, x)
                said = repr(diff).partition("\n")[0]
                agrees = ": they agree" in said and ", but" not in said
                trials.append(Trial("", 1.0, said, agrees, time.process_time() - began))
            yield f"healthy, {form}", trials
    finally:
        logging.disable(logging.NOTSET)

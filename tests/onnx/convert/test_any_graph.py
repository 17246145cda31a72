"""Whatever the wiring, the scopes and the names, the converted code computes the same."""

import inspect
import random

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.onnx import files
from tests.onnx.convert.converting import checked
from tests.onnx.oracle import floats
from tests.onnx.test_building import AWKWARD

PLAIN = ["a", "b", "a.0", "a.1", "0", "1", "7000", "weight", "append", "forward_2", "x"]


def random_model(seed, words):
    rng = random.Random(seed)
    inputs = rng.sample(words, 2)
    values, nodes, weights, scope = list(inputs), [], {}, []

    def weight(part, *shape):
        alike = [name for name, array in weights.items() if array.shape == shape]
        if alike and rng.random() < 0.3:
            return rng.choice(alike)
        owner = scope if rng.random() < 0.7 else rng.choices(words, k=2)
        name = ".".join([*owner, rng.choice([part, part, rng.choice(words)])])
        while name in weights or name in values:
            name += "_1"
        data = np.random.default_rng(len(weights)).standard_normal(shape).astype(np.float32)
        weights[name] = data if rng.random() < 0.8 else np.ones_like(data)
        return name

    for index in range(40):
        if rng.random() < 0.5:
            scope = scope[: rng.randint(0, 2)] + rng.choices(words, k=rng.randint(0, 2))
        x, other = rng.choice(values[-2:]), rng.choice(values)
        op_type = rng.choice(["Tanh", "Sub", "Add", "MatMul", "Gemm", "Reshape", "Softmax"])
        operands = [x]
        if op_type in ("Add", "MatMul", "Gemm"):
            operands += [weight("weight", 3, 3)] if op_type != "Add" else []
            operands += [weight("bias", 3)] if op_type != "MatMul" else []
        elif op_type == "Sub":
            operands.append(other)
        elif op_type == "Reshape":
            nodes.append(helper.make_node("Shape", [other], [f"shape{index}"]))
            operands.append(f"shape{index}")
        values.append(f"{rng.choice(words)}:{index}")
        options = {"transB": rng.randint(0, 1)} if op_type == "Gemm" else {}
        name = "/".join(["", *scope, f"{op_type}_{index}"])
        nodes.append(helper.make_node(op_type, operands, values[-1:], name, **options))
    formals, results = (
        [files.value(name, ("N", 3)) for name in dict.fromkeys(names)]
        for names in (inputs, [values[-1], *rng.sample(values[2:], 2)])
    )
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    return files.model(helper.make_graph(nodes, "main", formals, results, stored))


@pytest.mark.parametrize("words", [PLAIN, AWKWARD[-32:]], ids=["plain", "awkward"])
@pytest.mark.parametrize("seed", range(15))
def test_a_random_graph(seed, words):
    checked(random_model(seed, words), [floats(2, 3), floats(2, 3) + 1], tolerance=1e-3)


def test_inputs_keep_every_name_that_python_can_take():
    inputs = [files.value(name) for name in ("a.b", "a_b", "id", "_c_", "class")]
    nodes = [files.node("Concat", "a.b a_b id _c_ class", axis=0)]
    model, _ = checked(files.model(files.graph(nodes, inputs)), [floats(2) + i for i in range(5)])
    names = list(inspect.signature(model.forward).parameters)
    assert names == ["a_b_1", "a_b", "id", "_c_", "class_1"]

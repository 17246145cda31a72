"""ONNX nodes give on a GPU what they give on the CPU."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import tensorscope as ts

pytest.importorskip("onnx")
pytest.importorskip("onnx_ir")
pytest.importorskip("onnxruntime")

from tests.onnx import conformance, oracle

A = np.array([[2**40 + 1, -3, 5], [7, 2**20, -1]])
B = np.array([[2**20 + 1, 2], [-4, 6], [1, 9]])

PRODUCTS = {
    "MatMul": (("MatMul", A, B), {}, A @ B),
    "MatMul int32": (("MatMul", B.T.astype("i4") % 9, B.astype("i4")), {}, (B.T % 9) @ B),
    "Gemm": (("Gemm", A, B), {}, A @ B),
    "Gemm with all": (("Gemm", A.T, B.T, B[0]), {"transA": 1, "transB": 1}, A @ B + B[0]),
    "Einsum": (("Einsum", A, B), {"equation": "ij,jk->ik"}, A @ B),
}


def outputs(model, inputs, device):
    with conformance.saved(model) as path:
        trace = ts.load(path, device=device).run(*inputs)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, list(trace.output)), trace


@pytest.mark.parametrize("name", PRODUCTS)
def test_integer_products_are_exact(name, device):
    node, attributes, expected = PRODUCTS[name]
    model, feeds = oracle.one_node(*node, **attributes)
    [result], trace = outputs(model, feeds.values(), device)
    assert result.tolist() == expected.tolist()
    assert trace.output[0].device == device


class Remote(torch.Tensor):
    """Claims to be on a GPU, and like one has no integer products."""

    is_cuda = True

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func.__name__.strip("_") not in ("matmul", "einsum", "linear")
        result = super().__torch_function__(func, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if func is torch.Tensor.cpu else result


@pytest.mark.parametrize("name", PRODUCTS)
def test_integer_products_leave_the_gpu(name):
    node, attributes, expected = PRODUCTS[name]
    model, feeds = oracle.one_node(*node, **attributes)
    inputs = (torch.tensor(x).as_subclass(Remote) for x in feeds.values())
    [result] = conformance.generate(model).module(*inputs)
    assert result.tolist() == expected.tolist()


def differences(device, cases):
    """Runs one of the standard's cases for each operator and mix of dtypes."""
    seen, found = set(), {}
    for case in cases:
        is_random = case.operators & (conformance.RANDOM | {"Dropout"})
        if len(case.operators) > 1 or is_random:
            continue
        inputs = pickle.loads(case.data)[0][0]
        kind = (case.operators, *(str(getattr(x, "dtype", "")) for x in inputs))
        if kind in seen or conformance.judge(case).verdict != "right":
            continue
        seen.add(kind)
        expected, _ = outputs(case.model, conformance.as_torch(inputs), "cpu")
        try:
            actual, _ = outputs(case.model, conformance.as_torch(inputs), device)
            conformance.assert_same(actual, expected, rtol=1e-2, atol=1e-2)  # TF32 and float16
        except Exception as error:
            found[case.name] = repr(error)[:200]
    return len(seen), found


def test_a_case_of_each_operator_and_dtype(gpu):
    count, found = differences(gpu, conformance.cases())
    assert count > 300
    assert not found

"""A traced `torch.onnx.export` that fails is placed in the model."""

import io

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.zoo import Lambda


def untranslatable(_, x):
    return torch.linalg.eigvalsh(x)


def untranslatable_twice(_, x):
    first = torch.linalg.eigvalsh(x)
    return first + torch.linalg.eigvalsh(-x)


def raising(_, x):
    raise RuntimeError("Too soon.")


def branching(_, x):
    return x if x.sum() > 0 else -x


def misshapen(_, x):
    return x @ torch.ones(5, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("forward", "dynamo", "check", "says"),
    [
        (untranslatable, False, "onnx-export", "aten::linalg_eigvalsh"),
        (untranslatable_twice, True, "onnx-export", "could not be translated"),
        (raising, False, "unexplained", "Too soon"),
        (branching, True, "onnx-export", "needs a tensor's value"),
        (misshapen, True, "matmul-inner-size", ""),
    ],
)
def test_the_module_and_the_line_are_named(forward, dynamo, check, says):
    blocks = nn.ModuleList([nn.Sequential(nn.ReLU(), Lambda(forward))])
    model = Lambda(lambda net, x: net.blocks[0](x), blocks=blocks).eval()

    def export(x):
        torch.onnx.export(model, (x,), io.BytesIO(), dynamo=dynamo, verbose=False)

    trace = ts.trace(export, torch.eye(3))
    found = trace.findings.iloc[0]
    assert isinstance(trace.error, RuntimeError)
    assert (found.check, found.module) == (check, "blocks.0.1")
    assert (found.file, found.line) == (__file__, forward.__code__.co_firstlineno + 1)
    assert says in found.details


@pytest.mark.filterwarnings("ignore")
def test_an_op_inside_an_autograd_function():
    class Spectrum(torch.autograd.Function):
        forward = staticmethod(untranslatable)

    model = Lambda(lambda _, x: Spectrum.apply(x))
    trace = ts.trace(torch.onnx.export, model, (torch.eye(3),), io.BytesIO(), dynamo=False)
    found = trace.findings.iloc[0]
    assert (found.check, found.line) == ("onnx-export", untranslatable.__code__.co_firstlineno + 1)

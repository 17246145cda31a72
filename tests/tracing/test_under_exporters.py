"""A run in which one of torch's exporters follows the model too."""

import io

import pytest
import torch
from torch import nn

import tensorscope as ts


@pytest.mark.filterwarnings("ignore")
def test_the_tracers_own_ops_stay_out_of_a_jit_trace():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).eval(), torch.eye(3)
    plain, traced = io.BytesIO(), io.BytesIO()
    torch.onnx.export(model, (x,), plain, dynamo=False)
    ts.trace(torch.onnx.export, model, (x,), traced, dynamo=False)
    assert traced.getvalue() == plain.getvalue()
    assert torch.equal(ts.trace(torch.jit.trace, model, x).output(-x), model(-x))


def test_an_export_without_values_is_no_all_clear():
    model = nn.Linear(3, 3)
    with ts.load(model).record() as trace:
        torch.export.export(model, (torch.eye(3),))
    assert "without values" in trace.report()
    assert "never called" not in trace.report()

"""Extracted functions and reproducers on a GPU."""

import torch
from torch import nn

import tensorscope as ts
from tests.extraction.failures import run_in_process
from tests.zoo import Lambda, noisy


def test_a_function_moves_and_the_model_stays(device):
    model, x = noisy().to(device), torch.randn(3, 4, device=device)
    trace = ts.trace(model, x)
    for function in (trace.extract(), trace.extract(outputs=[-1])):
        assert function(x).device == device
        assert function.cpu()(*function.example_inputs).is_cpu
    assert {parameter.device for parameter in model.parameters()} == {device}


def test_an_index_out_of_range_is_reproduced_on_the_cpu(device, tmp_path):
    def forward(net, ids):
        return net.table(ids + torch.arange(3, device=device))

    model = Lambda(forward, table=nn.Embedding(3, 2)).to(device)
    text, error = run_in_process(
        ts.trace(model, torch.ones(3, dtype=torch.long, device=device)), tmp_path
    )
    assert "cuda" not in text.partition("\ndata = ")[2]
    assert isinstance(error, IndexError)

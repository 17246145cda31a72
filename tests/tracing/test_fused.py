"""Attention layers that torch runs as one kernel."""

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.zoo import noted, same

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|deprecated)")


def encoder_and_inputs():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.tensor([[False] * 4, [False, False, True, True]])
    return nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 4, 8), padding


@pytest.mark.parametrize("part", ["encoder", "layer", "attention"])
@pytest.mark.parametrize("whole_row", [False, True])
@torch.no_grad()
def test_fused_attention_stays_fused_and_the_trace_says_so(part, whole_row):
    encoder, x, padding = encoder_and_inputs()
    padding[1, :2] = whole_row
    model, args, kwargs = {
        "encoder": (encoder, [x], {"src_key_padding_mask": padding}),
        "layer": (encoder.layers[0], [x], {"src_key_padding_mask": padding}),
        "attention": (encoder.layers[0].self_attn, [x] * 3, {"key_padding_mask": padding}),
    }[part]
    trace = ts.trace(model, *args, **kwargs)
    same(trace.output, model(*args, **kwargs))
    same(trace.value(-1), trace.output)
    assert noted(trace, "fused")


@torch.no_grad()
def test_a_hook_inside_a_fused_layer_acts_like_torchs_own():
    encoder, x, padding = encoder_and_inputs()
    scope = ts.load(encoder)
    scope.hook("layers.1.linear1")
    trace, seen = scope.run(x, src_key_padding_mask=padding), []
    with encoder.layers[1].linear1.register_forward_hook(lambda m, args, y: seen.append(y)):
        same(trace.output, encoder(x, src_key_padding_mask=padding))
    same(trace.tensors["layers.1.linear1"].unbind(), seen[0].unbind())
    same(trace.value(-1), trace.output)
    assert noted(trace, "unfused")

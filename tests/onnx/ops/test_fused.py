"""The fused operators of onnxruntime."""

import numpy as np
import pytest

from tensorscope.errors import UnsupportedError
from tests.onnx.ops.draws import MICROSOFT, seeded
from tests.onnx.ops.forms import agree, written
from tests.onnx.oracle import floats


def test_gelus():
    x = floats(2, 3, 4)
    agree("Gelu", x, **MICROSOFT)
    agree("BiasGelu", x, floats(4), **MICROSOFT)
    agree("FastGelu", x, floats(4), **MICROSOFT)
    agree("QuickGelu", x, **MICROSOFT)


@seeded(8)
def test_products_and_convolutions(draw):
    flags = draw.some(transA=1, transB=1, alpha=0.5)
    batches = draw.some(transBatchA=1, transBatchB=1)
    draw.agree("FusedMatMul", *draw.floats(2, 3, 3, 3, 3), **flags, **batches, **MICROSOFT)
    fused = draw({"activation": "Tanh"}, {"activation": "LeakyRelu", "activation_alpha": 0.2})
    draw.agree("FusedGemm", *draw.floats(3, 3, 3), beta=2.0, **flags, **fused, **MICROSOFT)
    name, given = draw(("Relu", 0), ("Clip", [0.0, 1.5]), ("HardSigmoid", [0.3, 0.4]))
    fused = {"activation": name} | ({"activation_params": given} if given else {})
    inputs = draw.floats(1, 2, 5, 5), draw.floats(3, 2, 3, 3), draw.floats(3)
    residual = draw(None, draw.floats(1, 3, 3, 3))
    draw.agree("FusedConv", *inputs, residual, kernel_shape=[3, 3], **fused, **MICROSOFT)


@seeded(6)
def test_norms(draw):
    (x, skip), (scale, shift, bias) = draw.floats(2, 2, 3, 4), draw.floats(3, 4)
    bias, options = draw(None, bias), draw.some(epsilon=0.1) | MICROSOFT
    draw.agree("SkipLayerNormalization", x, skip, scale, draw(None, shift), bias, **options)
    draw.agree("SkipSimplifiedLayerNormalization", x, skip, scale, bias, **options)
    ids, segments, positions = np.int32(draw.ints(0, 4, (3, 2, 3)))
    words, places, kinds = draw.floats(3, 5, 4)
    segments, kinds = draw((segments, kinds), (None, None))
    mask, positions = draw(None, np.int32([[1, 1, 0], [1, 1, 1]])), draw(None, positions)
    inputs = ids, segments, words, places, kinds, scale, shift, mask, positions
    draw.agree("EmbedLayerNormalization", *inputs, outputs=3, **options)


def padding(draw, keys):
    lengths = np.int32(draw.ints(2, keys, 2))
    kept = np.int32(np.arange(keys) < lengths[:, None])
    return draw(None, lengths, kept, np.repeat(kept[:, None], 3, 1))


@seeded(16)
def test_attention_with_its_projection(draw):
    past = draw(None, draw.floats(2, 2, 2, 2, 4))
    keys = 3 if past is None else 5
    mask = draw(padding(draw, keys), np.int32([keys, 2, 0, 0]), padding(draw, keys))
    x, weight, bias = draw.floats(2, 3, 6), draw.floats(6, 24) / 2, draw.floats(24)
    options = draw.some(unidirectional=1, scale=0.3) | {"num_heads": 2} | MICROSOFT
    options["outputs"] = 1 if past is None else 2
    added = draw(None, draw.floats(2, 2, 3, keys)) if past is None else None
    draw.agree("Attention", x, weight, bias, mask, past, added, **options)
    codes = draw.codes(np.uint8, 2, 3, 6), draw.codes(np.int8, 6, 24)
    inputs = *codes, bias, *np.float32([draw.scales(), draw.scales() / 2]), mask
    inputs += np.uint8(60), np.int8(1), past
    draw.agree("QAttention", *inputs, atol=1e-4, **options)


@seeded(16)
def test_multi_head_attention(draw):
    past = draw([], list(draw.floats(2, 2, 2, 2, 4)))
    keys = 5 if past else 3
    inputs = *draw.floats(3, 2, 3, 8), draw(None, draw.floats(24)), padding(draw, keys)
    added = draw(None, draw.floats(1, 2, 3, keys))
    options = draw.some(unidirectional=1, scale=0.3) | {"num_heads": 2} | MICROSOFT
    draw.agree("MultiHeadAttention", *inputs, added, *past, outputs=1 + len(past), **options)


@seeded(16)
def test_group_query_attention(draw):
    batch, tokens, past = draw((2, 3, 0), (2, 1, 4), (1, 3, 2))
    q, (k, v) = draw.floats(batch, tokens, 64), draw.floats(2, batch, tokens, 32)
    inputs = [*draw((q, k, v), (np.concatenate([q, k, v], 2), None, None))]
    inputs += [*draw.floats(2, batch, 2, past, 16)]
    last = np.int32([past + tokens - 1, past + tokens - draw(1, 2 if past else 1)][:batch])
    inputs += [last, np.int32(past + tokens)]
    options = draw.some(scale=0.2, softcap=2.0, local_window_size=2) | MICROSOFT
    if draw(True, False):
        inputs += [*draw.floats(2, 8, 8)]
        options |= {"do_rotary": 1} | draw.some(rotary_interleaved=1)
    draw.agree("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **options)


def test_a_variant_that_is_not_written_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"com\.microsoft\.Attention with do_rotary"):
        written("Attention", floats(1, 2, 4), floats(4, 12), num_heads=2, do_rotary=1, **MICROSOFT)

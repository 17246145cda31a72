"""Recurrent layers, attention, spectra and losses."""

import numpy as np

from tests.onnx.conformance import as_torch, generate
from tests.onnx.ops.draws import GATES, MICROSOFT, layer, seeded
from tests.onnx.ops.forms import agree, ints, written
from tests.onnx.oracle import floats, one_node


@seeded(18)
def test_usual_recurrent_layers(draw):
    cell = draw(*GATES)
    inputs, attributes = layer(draw, cell)
    attributes |= {"linear_before_reset": 1} if cell == "GRU" else {}
    draw.agree(cell, *inputs, opset=draw(7, 14), **attributes)


@seeded(24)
def test_recurrent_variants(draw):
    cell = draw(*GATES)
    inputs, attributes = layer(draw, cell)
    sides = len(inputs[1])
    inputs[4] = draw(None, np.int32(draw.ints(0, 5, 2)))
    attributes |= draw.some(clip=0.7)
    if cell == "LSTM":
        inputs.append(draw(None, draw.floats(sides, 9)))
        attributes |= draw.some(input_forget=1)
    elif cell == "GRU":
        attributes |= draw.some(linear_before_reset=1)
    if draw(True, False):
        names = {"RNN": [], "GRU": ["Sigmoid"], "LSTM": ["HardSigmoid", "Softsign"]}[cell]
        names = [*names, draw("LeakyRelu", "ScaledTanh", "Elu", "Affine", "Relu")] * sides
        attributes |= {"activations": names, "activation_alpha": [0.3, 0.2, 0.4, 0.1]}
        attributes["activation_beta"] = [0.6, 0.5, 0.4, 0.7]
    draw.agree(cell, *inputs, atol=1e-4, **attributes)


def test_the_usual_lstm_runs_in_the_kernel_of_torch():
    source = written("LSTM", floats(5, 2, 4), floats(1, 12, 4), floats(1, 12, 3), hidden_size=3)
    assert "torch.lstm(" in source


@seeded(24)
def test_attention(draw):
    groups, past = draw(1, 2, 4), draw(0, 0, 2)
    q, k, v = draw.floats(2, 4, 3, 8), draw.floats(2, groups, 3, 8), draw.floats(2, groups, 3, 6)
    cache = [draw.floats(2, groups, past, size) for size in (8, 6)] if past else []
    attributes = draw.some(is_causal=1, scale=0.2) | draw({}, {}, {"softcap": 1.5})
    if draw(True, False):
        q, k, v = (x.transpose(0, 2, 1, 3).reshape(2, 3, -1) for x in (q, k, v))
        attributes |= {"q_num_heads": 4, "kv_num_heads": groups}
    added = draw.floats(*draw((), (2, 1), (2, 4)), 3, 3 + past)
    mask = draw(None, added, added > -0.5)
    draw.agree("Attention", q, k, v, mask, *cache, opset=23, outputs=3 if past else 1, **attributes)


def test_plain_attention_is_one_call():
    source = written("Attention", *floats(3, 1, 2, 3, 4), is_causal=1, opset=23)
    assert "F.scaled_dot_product_attention(x0, self.x1, self.x2, is_causal=True)" in source


@seeded(8)
def test_rotary_embedding(draw):
    x, heads = draw((draw.floats(2, 3, 5, 8), {}), (draw.floats(2, 5, 24), {"num_heads": 3}))
    width = draw(8, 4)
    options = heads | draw.some(interleaved=1) | ({"rotary_embedding_dim": 4} if width == 4 else {})
    tables, positions = draw.floats(2, 9, width // 2), ints(*draw.ints(0, 8, 10)).reshape(2, 5)
    options["num_heads"] = 3 if width == 4 else options.get("num_heads", 0)
    draw.agree("RotaryEmbedding", x, *tables, positions, opset=23, **options)
    draw.agree("RotaryEmbedding", x, positions, *tables, **MICROSOFT, **options)


@seeded(12)
def test_dft(draw):
    inverse, onesided = draw(0, 1), draw(0, 1)
    x = draw.floats(2, 6, 5, 1 + inverse if onesided else draw(1, 2))
    length, axis = (
        draw(None, np.int64(4), np.int64(9)),
        draw(1, 2, -2),
    )
    options = {"inverse": inverse, "onesided": onesided, "atol": 1e-4}
    options["reference"] = inverse and onesided  # onnxruntime differs where the length is unusual
    draw.agree("DFT", x, length, np.int64(axis), **options)
    draw.agree("DFT", x, length, axis=axis, opset=17, **options)


@seeded(6)
def test_stft_and_mel_weights(draw):
    size = draw(8, 10)
    frame = draw([draw.floats(size)], [None, np.int64(size)])
    draw.agree("STFT", draw.floats(2, 30, 1), np.int64(3), *frame, onesided=draw(0, 1), atol=1e-4)
    counts = ints(draw(8, 40), draw(64, 400), 16000)
    draw.agree("MelWeightMatrix", *counts, np.float32(draw(0, 20)), np.float32(7600))


def test_a_steady_signal_has_a_phase():
    window = np.float32(np.hanning(21)[:-1])
    model, feeds = one_node("STFT", np.full((1, 20, 1), 0.03, np.float32), np.int64(5), window)
    (spectrum,) = generate(model).module(*as_torch([*feeds.values()]))
    assert not (spectrum[..., 1] / spectrum[..., 0]).isnan().any()


def test_losses():
    x, target, weight = floats(4, 3, 2), ints(0, 1, 2, 2, 1, 0, 0, 2).reshape(4, 2), floats(3) ** 2
    agree("SoftmaxCrossEntropyLoss", x, target.astype(np.int32), weight, ignore_index=1, outputs=2)
    agree("NegativeLogLikelihoodLoss", x, target, reduction="sum")

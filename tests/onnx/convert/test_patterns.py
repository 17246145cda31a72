"""Each pattern is found where it is, and not in what only looks like it."""

import numpy as np
import pytest
import torch
from onnx import helper
from torch import nn

import tensorscope as ts
from tests.onnx.conformance import cases
from tests.onnx.convert.converting import checked, converted, parse
from tests.onnx.convert.node_cases import check
from tests.onnx.oracle import floats
from tests.onnx.test_building import own_registry  # noqa: F401

NORM = """g (float[N, 4, 4] x) => (float[N, 4, 4] y)
    <float two = {{{power}}}, float eps = {{0.001}}> {{
    mean = ReduceMean<axes = [{axis}]>(x)
    centred = Sub(x, mean)
    square = Pow(centred, two)
    variance = ReduceMean<axes = [{axis}]>(square)
    total = Add(variance, eps)
    deviation = Sqrt(total)
    normal = Div(centred, deviation)
    scaled = Mul(normal, ln__weight)
    y = Add(scaled, ln__bias)
}}"""
GELU = """g (float[N] x) => (float[N] y)
    <float r = {{{root}}}, float[1] one = {{1}}, float half = {{0.5}}> {{
    a = Div(x, r)
    b = Erf(a)
    c = Add(one, b)
    d = Mul({first}, half)
    y = Mul(d, {second})
}}"""


@pytest.mark.parametrize(("axis", "power", "found"), [(-1, 2, 1), (2, 2, 1), (1, 2, 0), (2, 4, 0)])
def test_layer_norm_spelled_out(axis, power, found):
    model = parse(
        NORM.format(axis=axis, power=power), 13, ln__weight=floats(4), ln__bias=floats(4) + 1
    )
    _, source = checked(model, [floats(2, 4, 4)])
    assert source.count("self.ln = nn.LayerNorm(4, eps=0.001)") == found


@pytest.mark.parametrize(
    ("root", "first", "second", "found"),
    [
        (1.4142135, "x", "c", 1),
        (1.4142135, "c", "x", 1),
        (1.41, "x", "c", 0),
        (1.4142135, "a", "c", 0),
    ],
)
def test_gelu_spelled_out(root, first, second, found):
    _, source = checked(parse(GELU.format(root=root, first=first, second=second)), [floats(9)])
    assert source.count("F.gelu(x)") == found


ATTENTION = """g (float[B, {heads}, 3, 4] q, float[B, 5, {heads}, 4] k, float[B, {heads}, 5, 4] v,
    float[B, 2, 1, 5] mask) => (float[B, 2, 3, 4] y) <float c = {{{divisor}}}> {{
    flipped = Transpose<perm = [0, 2, 3, 1]>(k)
    product = MatMul(q, flipped)
    scores = Div(product, c)
    total = Add(mask, scores)
    probs = Softmax<axis = {axis}>(total)
    y = MatMul(probs, v)
}}"""


@pytest.mark.parametrize(
    ("heads", "divisor", "axis", "found"),
    [(2, 2, -1, 1), (2, 7, 3, 1), (2, 2, 2, 0), (1, 2, 3, 0)],
)
def test_attention_spelled_out(heads, divisor, axis, found):
    mask = floats(2, 2, 1, 5)
    mask[0] = mask[1, :, :, 3:] = np.finfo(np.float32).min
    inputs = [floats(2, heads, 3, 4), floats(2, 5, heads, 4), floats(2, heads, 5, 4), mask]
    model = parse(ATTENTION.format(heads=heads, divisor=divisor, axis=axis))
    assert checked(model, inputs)[1].count("scaled_dot_product_attention") == found


def test_a_product_that_is_read_before_its_bias_is_computed_once():
    text = """g (float[2, 3] x) => (float[2, 4] y, float[2, 4] z) {
        y = MatMul(x, w)
        z = Add(y, b)
    }"""
    _, source = checked(parse(text, w=floats(3, 4), b=floats(4)), [floats(2, 3)])
    assert source.count("nn.Linear(") == source.count("nn.Linear(3, 4, bias=False)") == 1


def test_a_flattened_gemm_is_a_linear_on_all_axes():
    text = """g (float[B, T, 3] x) => (float[B, T, 4] y)
        <int64[2] flat = {-1, 3}, int64[1] n = {4}> {
        rows = Reshape(x, flat)
        product = Gemm(rows, fc__weight, fc__bias)
        leading = Shape<end = 2>(x)
        shape = Concat<axis = 0>(leading, n)
        y = Reshape(product, shape)
    }"""
    _, source = checked(parse(text, fc__weight=floats(3, 4), fc__bias=floats(4)), [floats(2, 5, 3)])
    assert "return (self.fc(x),)" in source


def test_a_lookup_that_may_count_from_the_end_is_no_embedding():
    text = "g (int64[2] i) => (float[2, 3] y) { y = Gather(table, i) }"
    checked(parse(text, table=floats(5, 3)), [np.array([-1, 2])])


@pytest.mark.parametrize(
    ("step", "found"), [("Sub(i, two)", 0), ("Add(i, minus)", 0), ("Add(i, two)", 1)]
)
def test_relative_positions_are_no_embedding(step, found):
    text = f"""g (int64[2] i) => (float[1, 2, 3] y)
        <int64 two = {{2}}, int64 minus = {{-2}}, int64[1] front = {{0}}> {{
        shifted = {step}
        positions = Unsqueeze(shifted, front)
        y = Gather(relative__weight, positions)
    }}"""
    _, source = checked(parse(text, relative__weight=floats(5, 3)), [np.array([0, 2])])
    assert source.count("nn.Embedding") == found


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize(
    ("coordinates", "found"), [("half_pixel", 1), ("align_corners", 1), ("pytorch_half_pixel", 0)]
)
def test_resizing_to_the_size_of_another_tensor(mode, coordinates, found):
    text = f"""g (float[N, 2, H, W] x, float[A, B] like) => (float[N, 2, A, B] y) {{
        leading = Shape<end = 2>(x)
        spatial = Shape(like)
        sizes = Concat<axis = 0>(leading, spatial)
        y = Resize<mode = "{mode}", coordinate_transformation_mode = "{coordinates}">(x, , , sizes)
    }}"""
    feeds = ([floats(2, 2, 5, 4), floats(*size)] for size in [(7, 9), (3, 4), (1, 2)])
    assert checked(parse(text), *feeds)[1].count("F.interpolate") == found


@pytest.mark.parametrize(("scale", "channels", "found"), [(1, 4, 1), (2, 4, 0), (1, 3, 0)])
def test_group_norm_spelled_out(scale, channels, found):
    text = f"""g (float[N, {channels}, L] x) => (float[N, {channels}, L] y)
        <int64[3] fold = {{0, 2, -1}}, float[2] s = {{1, {scale}}}, float[2] b = {{0, 0}}> {{
        groups = Reshape(x, fold)
        normal = InstanceNormalization<epsilon = 0.01>(groups, s, b)
        shape = Shape(x)
        y = Reshape(normal, shape)
    }}"""
    model = parse(text)
    for stored in model.graph.initializer[1:]:
        model.graph.node.insert(0, helper.make_node("Constant", [], [stored.name], value=stored))
    del model.graph.initializer[1:]
    _, source = checked(model, [floats(2, channels, 6)])
    assert source.count("F.group_norm(x, 2, eps=0.01)") == found


def test_the_ones_and_zeros_that_an_exporter_made_up_do_not_train():
    text = "g (float[N, 2, 3] x) => (float[] y) { y = InstanceNormalization(x, val_3, val_7) }"
    model = parse(text, val_3=np.ones(2, np.float32), val_7=np.zeros(2, np.float32))
    assert not list(checked(model, [floats(2, 2, 3)])[0].parameters())


def test_constants_fold_unless_they_would_grow():
    text = """g (float[300, 300] x) => (float[300, 300] y)
        <int64[2] s = {300, 300}, float c = {16}> {
        root = Sqrt(c)
        big = Expand(root, s)
        unused = Exp(x)
        y = Mul(x, big)
    }"""
    model, source = checked(parse(text), [floats(300, 300)])
    assert "4.0" in source
    assert "sqrt" not in source
    assert "exp(" not in source
    assert not model.state_dict()


def test_random_numbers_are_not_folded():
    model, _ = converted(parse("g () => (float[4] y) { y = RandomNormal<shape = [4]>() }"))
    assert not model()[0].equal(model()[0])


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min"])
def test_arithmetic_on_sizes_keeps_its_signs(op_type):
    text = f"""g (float[A, B] x) => (int64[2] y) <int64[2] c = {{7, 1}}, int64[2] d = {{3, -2}}> {{
        shape = Shape(x)
        less = Sub(shape, c)
        y = {op_type}(less, d)
    }}"""
    _, source = checked(parse(text), [floats(2, 4)], [floats(12, 1)])
    assert source.count("torch.tensor") == 1


def test_expand_keeps_an_axis_whose_size_turns_out_to_be_one():
    text = """g (float[A, 1] x, float[B, C] like) => (float[?, ?] y) {
        shape = Shape(like)
        y = Expand(x, shape)
    }"""
    checked(parse(text), [floats(3, 1), floats(1, 2)], [floats(1, 1), floats(4, 1)])


def test_computed_pads_go_to_the_right_sides():
    text = """g (float[A, B] x) => (float[?, ?] y) <int64[2] ends = {0, -1}, float v = {2}> {
        shape = Shape(x)
        pads = Concat<axis = 0>(shape, ends)
        y = Pad(x, pads, v)
    }"""
    assert "F.pad(x, " in checked(parse(text), [floats(2, 3)])[1]


@pytest.mark.parametrize("count", [0, 3])
def test_layers_and_state_inside_a_loop(count):
    text = """g (int64 n, bool flag, float[2, 2] x)
        => (float[2, 2] p, float[2, 2] q, float[N, 2, 2] s) {
        y = Neg(x)
        p, q, s = Loop(n, , x, y) <body = b (int64 i, bool c, float[2, 2] u, float[2, 2] v)
            => (bool d, float[2, 2] u2, float[2, 2] v2, float[2, 2] step) {
            d = Identity(c)
            t = Add(v, y)
            u2 = MatMul(t, w)
            v2 = Identity(u)
            step = If(flag) <
                then_branch = t () => (float[2, 2] r) { r = Mul(u, v) },
                else_branch = e () => (float[2, 2] r) { r = Identity(x) }>
        }>
    }"""
    feeds = ([np.array(count), np.array(flag), floats(2, 2)] for flag in (True, False))
    assert "nn.Linear" in checked(parse(text, w=floats(2, 2)), *feeds)[1]


SAMPLE = [
    *("test_conv_with_autopad_same", "test_convtranspose_pads", "test_convtranspose_output_shape"),
    *("test_batchnorm_epsilon", "test_gemm_all_attributes", "test_gemm_transposeB", "test_loop11"),
    *("test_layer_normalization_3d_axis1_epsilon_expanded", "test_if_seq", "test_scan9_sum"),
    *("test_attention_4d_gqa_expanded", "test_lstm_with_peepholes", "test_top_k"),
    *("test_sequence_map_add_2_sequences_expanded", "test_dequantizelinear_axis"),
]


@pytest.mark.parametrize("keep", [None, 1, 0])
@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_standards_cases(name, keep):
    (case,) = (case for case in cases() if case.name == name)
    check(case, keep)


def test_a_users_function_wins_over_a_pattern_and_may_bring_a_module(own_registry):  # noqa: F811
    @ts.operator("MatMul")
    def matmul(node, x, matrix):
        return node.call(str(node.field("nn.PReLU()", "act")), node.call("torch.mm", x, matrix))

    text = "g (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, w) }"
    model, _ = converted(parse(text, w=floats(2, 2)))
    assert model(-torch.eye(2))[0].equal(nn.PReLU()(-torch.tensor(floats(2, 2))))

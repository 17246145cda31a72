"""What a comparison says of an ONNX node that differs, crashes or reads the wrong input."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tensorscope as ts
from tests.comparison.models import exported, written


def one_node(folder, body, opset=20, name="m.onnx", given="float[1,8,5,5]", made="float[a,b,c,d]"):
    return written(folder / name, f"g ({given} x) => ({made} y) {{ {body} }}", opset)


SCALES = "s = Constant<value = float[4] {1, 1, 2, 2}>()"
WINDOW = "kernel_shape = [3, 3], pads = [1, 1, 1, 1]"


def doubled(**options):
    return lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", **options)


@pytest.mark.parametrize(
    ("function", "body", "opset", "words"),
    [
        (
            doubled(align_corners=True),
            f'{SCALES} y = Resize<mode = "linear">(x, , s)',
            20,
            ["align_corners=True", "'half_pixel'"],
        ),
        (
            doubled(),
            f'{SCALES} y = Resize<mode = "linear">(x, s)',
            10,
            ["opset 10", "'asymmetric'", "opset 11 or later"],
        ),
        (
            lambda x: F.avg_pool2d(x, 3, 1, 1),
            f"y = AveragePool<{WINDOW}>(x)",
            20,
            ["count_include_pad=True", "count_include_pad=0"],
        ),
        (lambda x: x.softmax(1), "y = Softmax(x)", 20, ["dim=1", "axis=-1"]),
        (lambda x: x.softmax(1), "y = Softmax<axis = 1>(x)", 11, ["opset 11", "all axes"]),
        (F.hardsigmoid, "y = HardSigmoid(x)", 20, ["alpha=0.2", "alpha=0.166667"]),
        (lambda x: F.leaky_relu(x, 0.2), "y = LeakyRelu(x)", 20, ["slope=0.2", "alpha=0.01"]),
        (
            lambda x: F.pixel_shuffle(x, 2),
            "y = DepthToSpace<blocksize = 2>(x)",
            20,
            ["'DCR'", "'CRD'"],
        ),
        (
            lambda x: x * 3,
            "c = Constant<value = float {2}>() y = Mul(x, c)",
            20,
            ["takes 3", "constant 2"],
        ),
    ],
)
def test_the_attribute_or_opset_that_differs_is_named(function, body, opset, words, tmp_path):
    path, x = one_node(tmp_path, body, opset), torch.randn(1, 8, 5, 5)
    for sides in ((function, path), (path, function)):
        cause = ts.compare(*sides, x).first.cause
        assert [x for x in words if x not in cause] == []


def test_two_files_are_told_apart_by_a_default_that_changed(tmp_path):
    old, new = (one_node(tmp_path, "y = Softmax(x)", x, f"{x}.onnx") for x in (11, 13))
    cause = ts.compare(old, new, torch.randn(1, 8, 5, 5)).first.cause
    assert "`axis=1` in the reference and `axis=-1` in the candidate" in cause
    assert "opset 11, and the candidate opset 13" in cause


def test_another_spelling_of_a_setting_is_no_cause(tmp_path):
    path = one_node(tmp_path, "a = Softmax<axis = -3>(x) y = Sin(a)")
    cause = ts.compare(lambda x: x.softmax(1).cos(), path, torch.randn(1, 8, 5, 5)).first.cause
    assert ("cos" in cause, "axis" in cause) == (True, False)
    bodies = (
        f"y = AveragePool<{WINDOW}{x}>(x)"
        for x in ("", ", strides = [1, 1], count_include_pad = 1")
    )
    files = (one_node(tmp_path, body, name=f"{n}.onnx") for n, body in enumerate(bodies))
    cause = ts.compare(*files, torch.randn(1, 8, 5, 5)).first.cause
    assert ("count_include_pad" in cause, "strides" in cause) == (True, False)


def test_integer_division_is_named_where_it_matters(tmp_path):
    body = "c = Constant<value = int64 {2}>() q = Div(x, c) f = Cast<to = 1>(q) y = Sin(f)"
    path, x = one_node(tmp_path, body, given="int64[3]", made="float[3]"), torch.tensor([-7, 3, 8])
    first = ts.compare(lambda x: (x // 2).float().sin(), path, x).first
    assert (first.op, "rounds toward zero" in first.cause) == ("floor_divide", True)
    assert "drops the fraction" in ts.compare(lambda x: (x / 2).sin(), path, x.abs()).first.cause
    assert "division" not in ts.compare(lambda x: (x // 2).float().cos(), path, x.abs()).first.cause


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds = nn.Embedding(9, 4), nn.Embedding(2, 4)

    def forward(self, ids, mask, kinds):
        return (self.words(ids) + self.kinds(kinds)) * mask[..., None]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["ids", "kinds", "mask"], "`kinds` where the reference reads `mask`"),
        (["kinds", "mask", "ids"], "`ids` where the reference reads `kinds`"),  # it crashes
        (["mask", "kinds", "ids"], "`mask` where the reference reads `ids`"),
    ],
)
def test_swapped_input_names(names, words, tmp_path):
    model, args = Embed().eval(), torch.tensor([[[5, 8, 3]], [[1, 1, 0]], [[0, 1, 1]]]).unbind()
    path = exported(model, args, tmp_path / "m.onnx", input_names=names)
    assert words in ts.compare(model, path, *args).first.cause


def test_swapped_names_of_inputs_that_do_not_fit_each_other(tmp_path):
    path = written(
        tmp_path / "m.onnx",
        "g (float[2,3] bias, float[3] x) => (float[2,3] y) { y = Sub(bias, x) }",
    )
    with pytest.raises(ts.UsageError, match="'bias' and 'x' seem to be swapped"):
        ts.compare(lambda x, bias: x - bias, path, torch.rand(2, 3), torch.rand(3))


def test_a_crash_reads_as_it_does_in_a_run(tmp_path):
    body = "s = Constant<value = int64[2] {5, 2}>() [fold] y = Reshape(x, s)"
    path, x = one_node(tmp_path, body, given="float[n]", made="float[a,b]"), torch.rand(14)
    diff = ts.compare(lambda x: x.reshape(-1, 2), path, x)
    assert ts.load(path).run(x).findings.details[0] in diff.first.cause
    assert "node `fold`" in diff.first.cause
    assert str(diff.error).startswith("In node fold: The input tensor cannot be reshaped")


def test_nodes_are_paired_inside_nested_branches(tmp_path):
    body = """t = ReduceSum<keepdims = 0>(x) zero = Constant<value = float {0}>()
        c = Greater(t, zero)
        y = If(c) <else_branch = b () => (s) { s = Neg(x) }, then_branch = a () => (r) {
            e = Exp(x)
            r = If(c) <else_branch = f () => (v) { v = Abs(e) },
                       then_branch = d () => (u) { n = Sin(e) u = Tanh(n) }>
        }>"""
    path, x = one_node(tmp_path, body), torch.rand(1, 8, 5, 5)
    scope = ts.load(path)
    diff = ts.compare(lambda x: x.exp().cos().tanh(), scope, x)
    assert (diff.first.op, diff.first.candidate) == ("cos", "Sin")
    assert ts.compare(lambda x: -x, scope, -x).first is None  # the scope's own graph is whole


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_file_takes_a_dtype(dtype, tmp_path):
    path = one_node(tmp_path, "a = Exp(x) y = Log(a)")
    x, recast = torch.rand(1, 8, 5, 5) + 1, ts.load(path, dtype=dtype)
    diff = ts.compare(path, recast, x)
    assert (diff.first, "PyTorch translation" in diff.notes[0]) == (None, True)
    first = ts.compare(path, recast, 20 * x).first
    assert (first and "overflows float16" in first.cause) == (dtype == "float16" or None)


def test_a_sigmoid_that_is_all_but_zero(tmp_path):
    """onnxruntime's is exact only to 1e-7, as in a detector's map of an empty page."""
    path, x = one_node(tmp_path, "y = Sigmoid(x)"), torch.randn(1, 8, 5, 5) - 16
    assert ts.compare(torch.sigmoid, path, x, other_inputs=False).first is None
    assert ts.compare(path, torch.sigmoid, x, other_inputs=False).first is None
    assert ts.compare(lambda x: torch.sigmoid(x + 6), path, x, other_inputs=False).first is not None


def test_error_that_could_not_be_taken_out_is_not_new(tmp_path):
    body = "c = Constant<value = float {0.5}>() a = Add(x, c) b = Log(a) y = Mul(b, b)"
    diff = ts.compare(
        lambda x: (x + 0.01).log().square(), one_node(tmp_path, body), torch.rand(1, 8, 5, 5)
    )
    inherited = diff.table[diff.table.status == "inherited"]
    assert diff.first.op == "add"
    assert "log" in set(inherited.op)
    assert not (inherited.new_error > 1e-4).any()

"""A model against its export, and one file against another."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import tensorscope as ts
from tensorscope.comparison.backends import onnx_node_runner
from tests.comparison.models import Net, blamed, changed, convnet, exported, transposed, written


@pytest.fixture(scope="module", params=["dynamo", "older"])
def export(request, tmp_path_factory):
    torch.manual_seed(0)
    net, x = Net().eval(), torch.randn(2, 5, 8)
    path = tmp_path_factory.mktemp("export") / "my net.ONNX"
    return net, x, exported(net, (x,), path, request.param == "dynamo")


def test_a_faithful_export_agrees_at_every_module(export):
    net, x, path = export
    for sides in ((net, path), (str(path), net), (ts.load(path), path)):
        diff = ts.compare(*sides, x.numpy())
        assert (diff.first, diff.notes, set(diff.table.status)) == (None, [], {"ok"})
        assert {"blocks.1", "blocks.1.attn", "blocks.1.rms", "head"} <= set(diff.table.module)
        assert diff.table.op.iloc[-1] == "optimised output"


@pytest.mark.parametrize(
    ("plant", "module", "cause"),
    [
        (lambda m: transposed(m, "blocks.1.attn.k"), "blocks.1.attn.k", "transposed"),
        (lambda m: changed(m, "blocks.0.norm", eps=0.1), "blocks.0.norm", "eps=0.1"),
        (lambda m: changed(m, "blocks.1.rms", eps=0.1), "blocks.1.rms", ""),
        (lambda m: changed(m, "blocks.0", act=nn.SiLU()), "blocks.0.act", "silu"),
        (lambda m: changed(m, "blocks.0", act=nn.Identity()), "blocks.0.act", ""),
        (lambda m: changed(m, "blocks.0.attn", scale=1.0), "blocks.0.attn", ""),
    ],
)
def test_a_fault_is_named_whichever_side_the_file_is(export, plant, module, cause):
    net, x, path = export
    for sides in ((plant(net), path), (path, plant(net))):
        diff = ts.compare(*sides, x)
        assert blamed(diff) == [module]
        assert cause in diff.first.cause


def test_our_own_translation_agrees_though_it_stores_weights_transposed(export):
    _, x, path = export
    diff = ts.compare(ts.load(path).model, path, x)
    assert (diff.first, diff.notes) == (None, [])


def test_attention_over_an_empty_row_truly_differs(tmp_path):
    pytest.importorskip("onnxscript", "0.7")  # earlier exports give zeros there, as torch does

    class Attend(nn.Module):
        def forward(self, x, mask):
            return nn.functional.scaled_dot_product_attention(x, x, x, mask)

    x, mask = torch.randn(1, 1, 3, 4), torch.ones(3, 3, dtype=torch.bool).tril()
    path = exported(Attend().eval(), (x, mask), tmp_path / "m.onnx", dynamo=True)
    assert ts.compare(Attend(), path, x, mask).first is None
    assert "left padding" in ts.compare(Attend(), path, x, mask.tril(-1)).first.cause


def test_the_values_are_onnxruntimes(export):
    net, x, path = export
    other = transposed(net, "blocks.1.attn.k")
    session = onnxruntime.InferenceSession(path)
    (theirs,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    expected = np.abs(other(x).detach().numpy() - theirs).max()
    assert ts.compare(other, path, x).table.abs_error.iloc[-1] == pytest.approx(expected)


def test_a_file_with_no_scopes_is_paired_by_weights_and_values(export, tmp_path):
    net, x, path = export
    proto = onnx.load(path)
    for node in proto.graph.node:
        node.ClearField("name")
        node.ClearField("metadata_props")
    onnx.save(proto, bare := tmp_path / "bare.onnx")
    assert ts.compare(net, bare, x).first is None
    assert ts.compare(transposed(net, "blocks.1.attn.v"), bare, x).first.module == "blocks.1.attn.v"
    assert (
        ts.compare(changed(net, "blocks.1.norm", eps=0.1), bare, x).first.module == "blocks.1.norm"
    )


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_fused_convolution_is_compared_with_the_norm(tmp_path, dynamo):
    model, x = convnet(), torch.randn(2, 3, 6, 6)
    path = exported(model, (x,), tmp_path / "m.onnx", dynamo)
    diff = ts.compare(model, path, x)
    assert (diff.first, diff.notes) == (None, [])
    assert list(diff.unpaired.query("reason == 'fused with its batch norm'").module) == ["0", "3"]
    for faulty in (transposed(model, "3"), changed(model, "4", eps=0.1)):
        for sides in ((faulty, path), (path, faulty)):
            assert blamed(ts.compare(*sides, x)) in (["3"], ["4"])


def test_a_recurrent_layers_unused_state_is_not_blamed(tmp_path):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.out = nn.LSTM(4, 2, 2, bidirectional=True), nn.Linear(4, 4)

        def forward(self, x):
            y, (hidden, _) = self.lstm(x)
            return self.out(y), hidden

    model, x = Tagger().eval(), torch.randn(3, 3, 4)
    path = exported(model, (x,), tmp_path / "m.onnx")
    assert set(ts.compare(model, path, x).table.status) == {"ok"}
    assert blamed(ts.compare(transposed(model, "out"), path, x)) == ["out"]


def test_a_quantized_file_is_judged_as_int8_unless_a_tolerance_is_given(net, x, tmp_path):
    path = exported(net, (x,), tmp_path / "m.onnx")
    # With all 8 bits, sums overflow on processors that have AVX2 and no VNNI.
    quantize_dynamic(path, small := tmp_path / "int8.onnx", reduce_range=True)
    assert ts.compare(net, small, x).first is None
    strict = ts.compare(path, small, x, rtol=1e-4)
    assert strict.first.harm == strict.table.harm.max()


def test_inputs_go_by_name_or_in_order(net, x, tmp_path):
    gain = torch.rand(3)
    named = exported(net, (x, gain), tmp_path / "a.onnx", input_names=["x", "gain"])
    assert ts.compare(net, named, kwargs={"gain": gain, "x": x}).first is None
    other = exported(net, (x, gain), tmp_path / "b.onnx", input_names=["first", "second"])
    assert ts.compare(net, other, x, kwargs={"gain": gain}).first is None
    assert ts.compare(ts.load(net, dtype="float64"), other, x.double(), gain).first is None
    with pytest.raises(ts.UsageError, match="nothing is left for 'gain'"):
        ts.compare(net, named, x)
    with pytest.raises(ts.UsageError, match="must have the shape"):
        ts.compare(net, named, x[:1], gain)
    diff = ts.compare(net, exported(net, (x,), tmp_path / "c.onnx"), x, gain)
    assert diff.first is not None
    assert "no input for `gain`" in diff.notes[0]


def test_subgraphs_sequences_functions_and_strings(tmp_path):
    path = written(
        tmp_path / "m.onnx",
        """g (float[4] x) => (float[4] y, string[4] words) {
            parts = SequenceConstruct(x, x)
            one = Constant<value_int = 1>()
            part = SequenceAt(parts, one)
            yes = Constant<value = bool {1}>()
            z = If(yes) <then_branch = a () => (r) { r = own.Twice(part) },
                         else_branch = b () => (s) { s = Neg(x) }>
            y = Sin(z)
            words = Cast<to = 8>(y)
        }
        <domain: "own", opset_import: ["": 20]> Twice (a) => (b) { b = Add(a, a) }""",
    )
    x = torch.randn(4)
    assert ts.compare(lambda x: (2 * x).sin(), path, x).first is None
    assert ts.compare(lambda x: (2 * x).cos(), path, x).first.op == "cos"


def test_a_mapping_can_name_a_value_of_the_file(tmp_path):
    path = written(
        tmp_path / "m.onnx", "g (float[4] x) => (float[4] y) { a = Neg(x) b = Exp(a) y = Sin(b) }"
    )
    model = nn.Sequential(nn.Softplus(), nn.Tanh())
    table = ts.compare(model, path, torch.randn(4), mapping={"0": "b"}).table
    assert table.set_index("module").candidate["0"] == "Exp"


def test_a_node_that_fails_is_shown_as_a_crash(tmp_path):
    path = written(
        tmp_path / "m.onnx", "g (float[4] x) => (float[4] y) { a = Sin(x) y = own.Missing(a) }"
    )
    diff = ts.compare(lambda x: x.sin().cos(), path, torch.randn(4))
    assert (diff.first.status, diff.first.op) == ("raised", "Missing")
    assert list(diff.table.status) == ["ok", "raised"]
    assert "Missing" in str(diff.error)


def test_a_fault_that_only_the_optimised_run_has(export, monkeypatch, tmp_path):
    net, x, path = export
    miscompiled = exported(
        transposed(net, "blocks.1.attn.v"),
        (x,),
        tmp_path / "m.onnx",
        input_names=[*ts.load(path).example_inputs()],
        output_names=[onnx.load(path).graph.output[0].name],
    )
    real = onnx_node_runner.session
    monkeypatch.setattr(
        onnx_node_runner,
        "session",
        lambda model, optimised, **more: real(
            miscompiled if optimised else model, optimised, **more
        ),
    )
    diff = ts.compare(net, path, x)
    assert diff.first.op == "optimised output"
    assert set(diff.table.status[:-1]) == {"ok"}

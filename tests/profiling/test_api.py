import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.graph import explorer_of
from tests.zoo import Lambda, tiny_gpt, zeroed

COSTS = ["seconds", "backward_seconds", "flops", "backward_flops", "saved_bytes"]


@pytest.fixture(scope="module")
def gpt():
    return ts.load(tiny_gpt()).profile(torch.arange(8)[None], backward=True, repeats=1)


def test_a_transformer_has_the_formulas_flops(gpt):
    tokens, width = 8, 16
    block = 24 * tokens * width**2 + 4 * tokens**2 * width
    assert gpt.flops == 2 * block + 2 * tokens * width * 50
    assert gpt.backward_flops == 2 * gpt.flops
    assert gpt.modules.set_index("module").flops["transformer.h.1"] == block


@pytest.mark.parametrize("column", ["flops", "backward_flops", "saved_bytes"])
def test_each_table_adds_up_to_the_total(gpt, column):
    sums = gpt.steps[column].sum(), gpt.lines[column].sum(), gpt.modules[column][0]
    assert sums == (getattr(gpt, column),) * 3


def test_the_times_add_up_too(gpt):
    assert gpt.modules.self_seconds.sum() == pytest.approx(gpt.seconds)
    assert gpt.modules.seconds[0] == pytest.approx(gpt.seconds)
    assert gpt.steps.backward_seconds.sum() == pytest.approx(gpt.backward_seconds)


@pytest.mark.parametrize("by", [*COSTS, "bytes_at_peak"])
def test_an_icicle_has_all_of_its_measure(gpt, by):
    (icicle,) = gpt.plot(by).data
    assert sum(icicle.values) == pytest.approx(gpt.modules[by][0])
    assert set(icicle.parents) - {""} <= set(icicle.ids)


def test_the_memory_figure_reaches_the_peak_and_shows_all_that_is_alive(gpt):
    forward, backward, alive = gpt.plot("memory").data
    assert max(forward.y + backward.y) == pytest.approx(sum(alive.x)) == gpt.peak_bytes / 1024


def test_without_a_backward_pass_its_columns_are_missing(profiled):
    profile = profiled(nn.Linear(2, 2), np.ones(2, np.float32))
    assert (profile.backward_seconds, profile.backward_flops, profile.flops) == (None, None, 8)
    for table in (profile.steps, profile.modules, profile.lines):
        assert list(table[COSTS].isna().all()) == [False, True, False, True, False]


def test_what_the_backward_pass_starts_from(profiled):
    model, x = nn.Linear(2, 2), torch.ones(3, 2)
    with torch.inference_mode():
        assert profiled(model, x, backward=True).backward_flops == 24
    two = Lambda(lambda m, x: {"logits": m.a(x) @ x.T, "loss": m.a(x).sum()}, a=model)
    assert list(profiled(two, x, backward=True).steps.backward_flops) == [0, 0, 0, 24, 0]
    pair = profiled(
        lambda x: (y := model(x), y.sum(), model(x), model.bias.sum()), x, backward=True
    )
    assert list(pair.steps.backward_flops) == [24, 0, 24, 0]
    frozen = profiled(model.requires_grad_(False), x, backward=True)
    assert (frozen.backward_flops, "to the inputs" in frozen.notes[0]) == (24, True)
    none = profiled(torch.argmax, x, backward=True)
    assert none.gaps == ["No output can be differentiated, so there was no backward pass."]
    assert none.backward_seconds is None


def test_an_onnx_file(tmp_path, profiled):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        net (float[3, 2] x) => (float[3, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
            ["/fc/MatMul"] h = MatMul(x, w)
            ["/act/Tanh"] y = Tanh(h)
        }""")
    onnx.save(model, tmp_path / "net.onnx")
    profile = profiled(tmp_path / "net.onnx", np.ones((3, 2), np.float32), backward=True)
    assert profile.steps[["node", "flops"]].to_numpy().tolist() == [
        ["/fc/MatMul", 24],
        ["/act/Tanh", 0],
    ]
    assert (profile.backward_flops, profile.parameter_bytes, profile.gaps) == (24, 16, [])


def test_compiled_code_says_which_numbers_are_eager(profiled):
    graphs = []

    def backend(graph, inputs):
        return graphs.append(graph) or graph

    model = torch.compile(nn.Sequential(nn.Linear(2, 2)), backend=backend)
    profile = profiled(model, torch.ones(2), backward=True)
    assert (profile.flops, profile.backward_flops) == (8, 8)
    assert "only for the total times" in profile.gaps[0]


def test_hooks_do_not_fire():
    scope = ts.load(nn.Sequential(nn.Linear(2, 2)))
    scope.hook("0", zeroed)
    profile = scope.profile(torch.ones(2), repeats=1)
    assert list(profile.steps.op) == ["linear"]
    assert "hooks did not fire" in profile.notes[0]


def test_a_call_with_no_op_has_every_view(profiled):
    profile = profiled(nn.Identity(), torch.ones(2))
    assert (len(profile.steps), profile.flops, profile.peak_bytes) == (0, 0, 0)
    assert "0 steps" in profile.report()
    assert len(profile.plot().data) == 1
    assert len(profile.plot("memory").data) == 2


def test_names_stay_text(profiled):
    model = nn.Sequential()
    model.add_module("<img src=x>", nn.Linear(2, 2))
    profile = profiled(model, torch.ones(2))
    figures = (json.dumps(profile.plot(x).to_plotly_json()) for x in ("flops", "memory"))
    for view in (profile._repr_html_(), *figures):
        assert "<img" not in view
        assert "&lt;img" in view


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kwargs": [1]}, "`kwargs` is a dict"),
        ({"backward": torch.sum}, "as `loss`"),
        ({"backward": torch.ones(2)}, "`backward` is True or False"),
        ({"loss": torch.ones(1)}, "`loss` is a function"),
        ({"loss": torch.exp}, r"one element; got \(2,\)"),
        ({"repeats": 0}, "`repeats` is a whole number"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ts.UsageError, match=words):
        ts.load(nn.Linear(2, 2)).profile(torch.ones(2), **options)


def test_a_plot_by_something_else(gpt):
    with pytest.raises(ts.UsageError, match="or 'memory', not by 'time'"):
        gpt.plot("time")


def test_the_graph_has_each_steps_costs(gpt):
    drawing = explorer_of(ts.Graph.from_json(gpt.graph.to_json())).drawing
    measures = drawing.measures(drawing.root)
    assert (measures["flops"], measures["saved_bytes"]) == (gpt.flops, gpt.saved_bytes)
    assert measures["backward_seconds"] == pytest.approx(gpt.backward_seconds)


def test_a_line_of_the_source_costs_what_its_calls_do(profiled):
    def square(x):
        return x @ x

    def model(x):
        y = square(square(x))
        return y + 1

    lines = repr(profiled(model, torch.ones(2, 2)).source()).splitlines()
    for code in ("return x @ x", "y = square("):
        assert "32 FLOPs" in next(x for x in lines if code in x)
    assert "FLOPs" not in next(x for x in lines if "y + 1" in x)

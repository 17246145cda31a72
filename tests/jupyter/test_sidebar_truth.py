"""The sidebar acts on the model as it is now, and says when a result is of an earlier one."""

import pytest

from tensorscope.jupyter.staleness import CHECKING

_SETUP = """\
import json, onnx, numpy as np
from tensorscope.jupyter import widget
from tensorscope.jupyter.service import Service
from tensorscope.jupyter.viewer import Viewer
def _ask(viewer, method, params):
    heard = {}
    service = Service(viewer, lambda data, _: heard.update(json.loads(json.dumps(data))))
    service.handle({"id": 0, "method": method, "params": params})
    service.push_state()
    return repr(heard)
def _export(op, weight=1.0, **options):
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[2, 4] x) => (float[2, 4] y)'
    proto = onnx.parser.parse_model(text + "{ y = %s(x, w) }" % op)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, weight, "f4"), "w"))
    proto.graph.node[0].name = "shift"
    onnx.save(proto, "again.onnx", **options)
_sidebar = Viewer()
"""


class View:
    """The sidebar, or a widget, whose viewer is in this variable of the kernel."""

    def __init__(self, kernel, viewer="_sidebar"):
        self._kernel, self._viewer = kernel, viewer

    def attempt(self, method, /, **params):
        return self._kernel.value(f"eval(_ask({self._viewer}, {method!r}, {params!r}))")

    def ask(self, method, /, **params):
        heard = self.attempt(method, **params)
        assert "error" not in heard, heard["error"]
        assert "failure" not in heard["state"], heard["state"]
        return heard["result"]

    @property
    def state(self):
        return self.attempt("model.choices")["state"]

    def pick(self, source, dtype=""):
        self.ask("model.load", source=source, device="", dtype=dtype)

    def run(self, inputs="x", debug=False):
        self.ask("model.start", inputs=inputs, debug=debug)

    def compare(self, source="", dtype=""):
        self.ask("compare.start", source=source, device="", dtype=dtype)
        return self.ask("compare.details")


@pytest.fixture
def sidebar(kernel):
    kernel.run(_SETUP)
    return View(kernel)


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("ts.load(model[0]);", "The model is now Block"),
        ("ts.load(model, dtype='float16');", "The model is now Sequential (float16)"),
        ("model = nn.Tanh()", "`model` holds another model"),
        ("model.eval();", "have changed"),
        ("model.append(nn.Tanh());", "have changed"),
        ("nn.init.zeros_(model[0].mlp.bias);", "have changed"),
        ("torch.optim.Adam(model.parameters(), fused=True).step()", "weights have changed"),
        ("x[1, 2] = 5", "`x` has changed"),
    ],
)
def test_a_change_puts_the_run_and_the_comparison_out_of_date(kernel, sidebar, cell, reason):
    sidebar.pick("model")
    sidebar.run()
    sidebar.compare()
    sidebar.ask("hooks.add", pattern="0")
    sidebar.ask("findings.backward")
    kernel.run("model(x).sum().backward()")
    state = sidebar.state
    assert state["trace"]["subject"] == "model: Sequential on `x`"
    assert (state["trace"]["stale"], state["comparison"]["stale"]) == ("", "")
    kernel.run(cell)
    state = sidebar.state
    assert reason in state["trace"]["stale"]
    assert state["comparison"]["stale"]


@pytest.mark.parametrize(
    ("rest", "reason"), [("model.eval();", "modes"), ("model[0].mlp.bias.data += 1", "`.data`")]
)
def test_a_change_in_the_cell_of_the_run_counts_too(kernel, sidebar, rest, reason):
    kernel.run(f"ts.trace(model, x); {rest}")
    assert reason in sidebar.state["trace"]["stale"]


def test_a_recorded_training_step_is_not_out_of_date_by_its_own_update(kernel, sidebar):
    kernel.run(
        "%%tensorscope\nmodel(x).sum().backward(); torch.optim.SGD(model.parameters()).step()"
    )
    assert sidebar.state["trace"]["stale"] == ""
    kernel.run("model[1].attn.bias.data += 1")
    assert "weights have changed" in sidebar.state["trace"]["stale"]


def test_only_a_model_that_is_picked_after_a_run_replaces_it(kernel, sidebar):
    kernel.run("earlier = ts.load(nn.Sequential(nn.Tanh()))")
    kernel.run("ts.trace(model, x);")
    kernel.run("earlier.hook('0');")
    assert sidebar.state["trace"]["stale"] == ""
    kernel.run("ts.load(nn.ReLU());")
    assert sidebar.state["trace"]["stale"] == "The model is now ReLU."


def test_an_earlier_model_s_run_stays_out_of_date_when_it_is_looked_at(kernel, sidebar):
    kernel.run(
        "trace = ts.trace(model, x); other = nn.Tanh(); ts.load(other); _old = Viewer(trace)"
    )
    View(kernel, "_old").ask("steps.select", step=1)
    assert sidebar.state["trace"]["stale"] == "The model is now Tanh, from `other`."
    assert sidebar.ask("hooks.match", pattern="*:linear")["total"] == 0


@pytest.mark.parametrize(
    ("cell", "reason"),
    [("other[0].mlp.bias.data += 1", "weights have"), ("other = nn.Tanh()", "`other` holds")],
)
def test_a_comparison_from_a_cell_follows_its_own_models(kernel, sidebar, cell, reason):
    kernel.run("import copy; other = copy.deepcopy(model); ts.compare(model, other, x);")
    kernel.run("unrelated = nn.Tanh()")
    kernel.run("unrelated = nn.ReLU()")
    assert sidebar.state["comparison"]["stale"] == ""
    kernel.run(cell)
    assert reason in sidebar.state["comparison"]["stale"]


@pytest.mark.parametrize("dtype", ["", "float64"])
def test_hooks_and_compare_take_the_model_as_it_is_now(kernel, sidebar, dtype):
    sidebar.pick("model", dtype)
    sidebar.run()
    kernel.run("import copy; model = nn.Sequential(*model, Block()); other = copy.deepcopy(model)")
    assert sidebar.state["scope"]["stale"] == "`model` holds another model now."
    assert sidebar.compare("other")["first"] is None
    assert sidebar.ask("hooks.match", pattern="2.*")["names"] == ["2.attn", "2.mlp"]
    sidebar.ask("hooks.add", pattern="2.mlp")
    sidebar.run()
    assert kernel.value("list(current.trace.tensors)") == ["2.mlp"]


def test_the_statistics_of_a_weight_are_read_on_request(kernel, sidebar):
    kernel.run("_export('Add', 3, save_as_external_data=True, location='w.data', size_threshold=0)")
    sidebar.pick("again.onnx")
    assert sidebar.ask("graph.ask", method="details", params={"id": "node:shift"})["hasUnmeasured"]
    rows = sidebar.ask("graph.measure", id="node:shift")["rows"]
    assert rows == [["w", "min 3, max 3, mean 3, std 0"]]
    kernel.run("np.full(4, 5, 'f4').tofile('w.data')")
    assert "w.data" in sidebar.attempt("graph.measure", id="node:shift")["error"]
    kernel.run("import os; os.remove('again.onnx'); os.remove('w.data')")


def test_the_sidebar_s_call_is_shown_as_no_line(kernel, sidebar):
    kernel.run("plain = nn.Sequential(nn.Linear(4, 4))")
    sidebar.pick("plain")
    sidebar.run("bad")
    shown = kernel.value("[repr(t := current.trace), t._repr_html_(), t.graph.to_json()]")
    assert all("sidebar:" not in text and "the sidebar" in text for text in shown)
    sidebar.run()
    sidebar.compare()
    assert "the sidebar" in kernel.value("current.comparison.graph.to_json()")


def test_a_widget_keeps_the_metadata_that_anywidget_gives_it(kernel, sidebar):
    kernel.run("""
from types import SimpleNamespace as _Module
sys.modules["google.colab.output"] = _Module(
    enable_custom_widget_manager=lambda: None, _widgets=_Module(_installed_url="manager.js")
)
try:
    _data, _metadata = get_ipython().display_formatter.format(_shown := ts.trace(model, x))
finally:
    del sys.modules["google.colab.output"]
""")
    kind = "application/vnd.jupyter.widget-view+json"
    expected = {kind: {"colab": {"custom_widget_manager": {"url": "manager.js"}}}}
    assert kernel.value("_metadata") == expected
    assert {kind, "text/html", "text/plain"} < kernel.value("set(_data)")


def test_a_refused_input_puts_the_run_out_of_date(sidebar):
    sidebar.pick("model")
    sidebar.run()
    heard = sidebar.attempt("model.start", inputs="typo", debug=False)
    assert "did not start" in heard["state"]["trace"]["stale"]
    sidebar.run()
    assert sidebar.state["trace"]["stale"] == ""


@pytest.mark.parametrize("in_a_cell", [False, True])
def test_a_cast_copy_is_of_the_model_as_it_is_now(kernel, sidebar, in_a_cell):
    if in_a_cell:
        kernel.run("%tensorscope load model --dtype float64")
    else:
        sidebar.pick("model", "float64")
    sidebar.ask("hooks.add", pattern="1")
    kernel.run("model.append(nn.Dropout()).eval(); model[0].mlp.weight.data += 1")
    sidebar.run()
    assert kernel.value("torch.allclose(current.trace.output, model(x).double(), atol=1e-5)")
    assert kernel.value("current.trace.steps.op.iloc[-1]") == "dropout"
    assert kernel.value("list(current.trace.tensors)") == ["1"]


def test_a_copy_that_the_notebook_holds_is_run_as_it_is(kernel, sidebar):
    kernel.run("held = ts.load(model, dtype='float64'); held.model.append(nn.Tanh());")
    sidebar.run()
    assert kernel.value("current.trace.steps.op.iloc[-1]") == "tanh"


def test_a_model_loaded_in_a_cell_follows_its_variable(kernel, sidebar):
    kernel.run("ts.load(model);")
    kernel.run("model = nn.Tanh()")
    sidebar.run()
    assert kernel.value("list(current.trace.steps.op)") == ["tanh"]


def test_a_file_that_was_exported_again_is_read_again(kernel, sidebar):
    external = "save_as_external_data=True, location='again.data', size_threshold=0"
    kernel.run("_export('Add'); ts.load('again.onnx');")
    sidebar.run()
    kernel.run(f"_export('Mul', 3, {external})")
    assert "file has been written" in sidebar.state["trace"]["stale"]
    sidebar.run()
    assert kernel.value("current.trace.output[0][0, 0].item()") == 3
    kernel.run("np.full(4, 5, 'f4').tofile('again.data')")
    sidebar.run()
    assert kernel.value("current.trace.output[0][0, 0].item()") == 5
    assert "Cell" in kernel.run("%%tensorscope\nx.sin();").text
    kernel.run("import os; os.remove('again.onnx'); os.remove('again.data')")


def test_an_onnx_model_in_a_variable_is_offered_and_followed(kernel, sidebar):
    kernel.run(
        "_export('Add'); proto = onnx.load('again.onnx'); import os; os.remove('again.onnx')"
    )
    assert {"name": "proto", "kind": "ModelProto"} in sidebar.ask("model.choices")["models"]
    sidebar.pick("proto")
    sidebar.run()
    assert sidebar.state["trace"]["stale"] == ""
    kernel.run("proto.graph.node[0].op_type = 'Sub'")
    assert sidebar.state["trace"]["stale"] == "`proto` holds another model now."
    sidebar.run()
    assert kernel.value("list(current.trace.steps.op)") == ["sub"]
    kernel.run("ts.compare(lambda x: x - 1, proto, x); ts.load(proto); proto.doc_string = 'new'")
    state = sidebar.state
    assert (bool(state["scope"]["stale"]), state["comparison"]["stale"]) == (True, "")
    kernel.run("proto.graph.node[0].op_type = 'Mul'")
    assert "`proto` holds" in sidebar.state["comparison"]["stale"]
    kernel.run("del proto")


def test_a_run_from_the_sidebar_is_a_change_for_an_earlier_result(kernel, sidebar):
    kernel.run("model.calls = []; model.register_forward_hook(lambda m, *_: m.calls.append(1));")
    sidebar.pick("model")
    requests = [("profile.start", {"backward": False}), ("model.start", {"debug": False})]
    kernel.value(f"[_ask(_sidebar, x, y | dict(inputs='x')) for x, y in {requests}]")
    kernel.run("pass")
    state = sidebar.state
    assert (state["trace"]["stale"], "attributes" in state["profile"]["stale"]) == ("", True)


def test_a_large_model_is_checked_once_the_kernel_is_quiet(kernel, sidebar):
    kernel.run("from tensorscope.jupyter import model_changes as _changes; ts.trace(model, x);")
    with kernel.main_shell() as page:
        comm = page.open_comm("tensorscope")
        page.send("comm_msg", comm_id=comm, data={"id": "0", "method": "connect"})
        page.await_message(lambda x: _stale(x) == "")
        try:
            kernel.run("_most, _changes.MAX_AT_ONCE = _changes.MAX_AT_ONCE, 0; model.eval();")
            page.await_message(lambda x: _stale(x) == "The model's modes have changed since.")
        finally:
            kernel.run("_changes.MAX_AT_ONCE = _most")
            page.await_status(page.send("comm_close", comm_id=comm, data={}), "idle")
    assert CHECKING in map(_stale, page.heard)


def _stale(message):
    state = message["content"].get("data", {}).get("state", {})
    return state["trace"]["stale"] if state.get("trace") else None


def test_a_cell_s_watch_goes_with_the_model_that_it_trained(kernel, sidebar):
    kernel.run("other = Block()")
    kernel.run("%%tensorscope --watch\nmodel(x).sum().backward()")
    kernel.run("other = Block()\nts.load(model);")
    assert sidebar.state["watch"]["stale"] == ""
    sidebar.pick("other")
    assert sidebar.state["watch"]["stale"] == "The model is now Block (`other`)."
    sidebar.pick("model")
    kernel.run("model = Block()")
    assert sidebar.state["watch"]["stale"] == "`model` holds another model now."


def test_a_file_whose_data_has_changed_stops_nothing_that_is_about_another_model(kernel, sidebar):
    kernel.run("with ts.load(model).watch():\n model(x).sum().backward()")
    kernel.run("_export('Add', save_as_external_data=True, location='a.data', size_threshold=0)")
    sidebar.pick("again.onnx")
    sidebar.run()
    kernel.run("np.full(4, 5, 'f4').tofile('a.data')")
    assert sidebar.state["watch"]["stale"].startswith("The model is now again.onnx")
    sidebar.ask("model.choices")
    assert "Cell" in kernel.run("%%tensorscope\nx.sin();").text
    for options in ("", "--model model"):
        shown = kernel.run(f"%%tensorscope --watch {options}\nmodel(x).sum().backward()")
        assert "Watch of" in shown.texts[-1]
    kernel.run("import os; os.remove('again.onnx'); os.remove('a.data')")


@pytest.mark.parametrize("source", ["", "model"])
def test_a_float16_run_is_compared_with_the_model_that_it_was_cast_from(kernel, sidebar, source):
    kernel.run("model[0].attn.weight.data.fill_(3e4)")
    sidebar.pick("model", "float16")
    sidebar.run()
    details = sidebar.compare(source)
    assert details["title"] == "Sequential (float32) against Sequential (float16)"
    assert details["first"]["module"] == "0.attn"
    assert sidebar.state["scope"]["dtype"] == "float16"
    where = sidebar.ask("graph.ask_comparison", method="locate", params={"step": 0})["path"]
    levels = sidebar.ask("graph.ask_comparison", method="levels", params={"ids": ["", *where]})
    (box,) = (x for level in levels["levels"].values() for x in level if x["id"] == where[-1])
    assert box["measures"]["error"] == "Infinity"
    assert details["curve"][0] is None


def test_another_model_gets_the_inputs_of_a_cast_run_in_its_own_dtype(kernel, sidebar):
    kernel.run("import copy; other = copy.deepcopy(model)")
    sidebar.pick("model", "float64")
    sidebar.run()
    assert sidebar.compare("other")["first"] is None
    kernel.run("nn.init.zeros_(other[0].mlp.bias);")
    assert sidebar.state["comparison"]["stale"]
    kernel.run("diff = %tensorscope current comparison")
    assert kernel.value("diff is current.comparison")


def test_every_row_of_a_comparison_can_be_listed(kernel, sidebar):
    kernel.run("ts.trace(nn.Sequential(*(nn.Tanh() for _ in range(110))), x);")
    last = sidebar.compare()["total"] - 1
    assert sidebar.ask("compare.page", start=100)[-1][0] == last > 100


@pytest.mark.parametrize("shown", ["trace", "trace.graph"])
def test_an_inline_graph_hooks_its_own_model(kernel, sidebar, shown):
    kernel.run(
        "first = ts.load(model); trace = first.run(x); last = ts.load(nn.Sequential(Block()))"
    )
    kernel.run(f"_inline = Viewer({shown})")
    inline = View(kernel, "_inline")
    inline.ask("hooks.add", pattern="0.mlp", of_graph=True)
    assert kernel.value("first.has_hooks, last.has_hooks") == (True, False)
    assert inline.state["graphHooks"] == ["0.mlp"]


def test_an_inline_graph_shows_the_debugger_that_it_starts(kernel, sidebar):
    kernel.run("trace = ts.trace(model, x); _inline = Viewer(trace)")
    inline = View(kernel, "_inline")
    inline.ask("stepper.run_to", pattern="1.attn")
    assert inline.state["debugger"]["title"] == "Leaving 1.attn"
    inline.ask("stepper.move", how="stop")
    assert kernel.value("_inline.trace is trace")


def test_an_unreadable_variable_is_named_and_the_rest_are_offered(kernel, sidebar):
    kernel.run("import io; _file = io.BytesIO(); np.savez(_file, a=np.ones(2)); _file.seek(0)")
    kernel.run("with np.load(_file) as closed: pass\nlazy, newest = nn.LazyLinear(2).weight, x + 1")
    choices = sidebar.ask("model.choices")
    kernel.run("del closed, lazy, newest")
    assert choices["remark"] == "Could not read lazy and closed."
    assert choices["inputs"][0]["name"] == "newest"
    assert {"name": "model", "kind": "Sequential"} in choices["models"]


def test_a_model_keeps_its_hooks_inputs_and_breakpoints(kernel, sidebar):
    kernel.run("other = nn.Sequential(nn.Tanh())")
    sidebar.pick("model")
    sidebar.ask("hooks.add", pattern="*.mlp")
    sidebar.run("x * 2", debug=True)
    sidebar.ask("stepper.add", pattern="1.attn")
    sidebar.pick("other")
    assert (sidebar.state["hooks"], sidebar.state["scope"]["inputs"]) == ([], "")
    sidebar.pick("model")
    assert (len(sidebar.state["hooks"]), sidebar.state["scope"]["inputs"]) == (1, "x * 2")
    sidebar.run(debug=True)
    sidebar.ask("stepper.move", how="resume")
    assert sidebar.state["debugger"]["title"] == "Leaving 1.attn"
    sidebar.pick("other")
    sidebar.run(debug=True)
    debugger = sidebar.state["debugger"]
    assert debugger["breakpoints"] == []
    assert debugger["place"]["label"].startswith("activation.py:")


def test_an_edit_is_shown_while_it_holds(kernel, sidebar):
    kernel.run("dbg = ts.load(model).debug(x).step(); dbg.output = dbg.output * 0; dbg.step();")
    assert sidebar.state["debugger"]["reasons"] == ["edited"]
    kernel.run("dbg.goto(0);")
    assert sidebar.state["debugger"]["reasons"] == []


def test_a_debugger_s_output_keeps_the_position_that_its_cell_reached(kernel, sidebar):
    kernel.run("dbg = ts.load(model).debug(x)\ndbg")
    kernel.run("dbg.step()")
    kernel.run("dbg.position")
    frozen = "[(x.service.frozen or '')[:6] for x in widget._outputs if x.shown() is dbg]"
    assert kernel.value(frozen) == ["Step 0", ""]
    kernel.run("%tensorscope continue")
    assert kernel.value(frozen) == ["Step 0", "Step 1"]


def test_the_nan_filter_says_when_it_cannot_tell(kernel, sidebar):
    for stats in (True, False):
        kernel.run(f"ts.load(model, stats={stats}).run(x);")
        page = sidebar.ask("steps.page", text="", nonfinite=True, start=0, count=9)
        assert (page["total"], "no statistics" in page["remark"]) == (0, not stats)


def test_search_finds_weights_outputs_and_the_nodes_of_a_run(kernel, sidebar):
    def total(text):
        return sidebar.ask("graph.ask", method="search", params={"text": text})["total"]

    kernel.run("ts.trace(model, x);")
    assert total("1.mlp.weight") == 1
    kernel.run("_export('Add'); ts.load('again.onnx'); import os; os.remove('again.onnx')")
    assert total("w") == 1
    assert total("y") >= 1
    sidebar.run()
    assert total("shift") == 1

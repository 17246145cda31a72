import pytest


def test_load_hook_run_and_checks(kernel):
    loaded = kernel.run("%tensorscope load model")
    assert loaded.text.startswith("Scope(Sequential, 80 parameters")
    assert "<table" in loaded.html
    assert "of 1.attn." in kernel.run("%tensorscope hook '*.attn' --exclude \"0.*\"").text
    assert not kernel.run("trace = %tensorscope run x").texts
    assert kernel.value("list(trace.tensors), torch.equal(trace.output, model(x))") == (
        ["1.attn"],
        True,
    )
    assert "matmul-inner-size" in kernel.run("%tensorscope run bad").text
    assert "0.attn" in kernel.run("%tensorscope checks").html


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("model[0].attn", "Linear, 20 parameters"),
        ("nn.Linear(2, 3, bias=False)  # a comment", "Linear, 6 parameters"),
        ("(lambda a, b: a + b)", "<lambda>, function"),
        ("model --device=meta --dtype bf16", "bfloat16, meta"),
        ("model device=where dtype=torch.float64", "float64, meta"),
        ("'my model.pt' --trust", "my model.pt, 80"),
        ("my model.pt trust=True", "my model.pt, 80"),
        ("path --trust", "my model.pt, 80"),
        ("$path --trust", "my model.pt, 80"),
    ],
)
def test_load_takes_variables_expressions_and_paths(kernel, typed, expected):
    kernel.run("path, where = 'my model.pt', 'meta'; torch.save(model, path)")
    assert expected in kernel.run(f"%tensorscope load {typed}").text


def test_no_stats(kernel):
    kernel.run("%tensorscope load model --no-stats\ntrace = %tensorscope run x")
    assert kernel.value("trace.steps['max'].count().item(), len(trace.steps)") == (0, 6)


@pytest.mark.parametrize(
    "typed",
    [" x, scale=2", "(x, scale=2)", " (x + 0) * 1, 2  # doubled", " *[x], **{'scale': run}"],
)
def test_run_takes_arguments_as_python_does(kernel, typed):
    kernel.run(f"run = 2\n%tensorscope load model[0]\ntrace = %tensorscope run{typed}")
    assert kernel.value("torch.equal(trace.output, model[0](x) * 2)")


def test_run_points_at_its_own_line_and_names_its_argument(kernel):
    shown = kernel.run("%tensorscope load nn.Linear(4, 2)\n\n%tensorscope run bad * 2")
    assert f"(In[{shown.count}]:3)" in shown.text
    assert "`bad * 2` is (2, 3)" in shown.text


def test_a_semicolon_hides_the_result(kernel):
    assert not kernel.run("%tensorscope load model;\n%tensorscope run x;").texts
    assert kernel.value("len(current.trace.steps)") == 6


def test_magics_see_local_variables(kernel):
    kernel.run(
        "%tensorscope load model\n"
        "def probe(batch, layer):\n"
        "    %tensorscope hook {layer}.mlp\n"
        "    trace = %tensorscope run batch\n"
        "    return {name: tuple(kept.shape) for name, kept in trace.tensors.items()}"
    )
    assert kernel.value("probe(torch.ones(5, 4), 1)") == {"1.mlp": (5, 4)}


def test_a_hook_that_is_typed_again_replaces_itself(kernel):
    kernel.run("%tensorscope load model")
    for _ in range(2):
        kernel.run("def twice(name, t, layer): return t * 2\n%tensorscope hook 1 --callback twice")
    kernel.run("%tensorscope hook 1 --on input\ntrace = %tensorscope run x")
    assert kernel.value("torch.equal(trace.output, model(x) * 2), len(trace.tensors)") == (True, 1)


def test_unhook(kernel):
    kernel.run("scope = ts.load(model)\nfor name in ('*.attn', '0', '1'): scope.hook(name)")
    assert kernel.run('%tensorscope unhook "*.attn"').text == "Removed 1 hook."
    assert "Hooked: '0' and '1'" in kernel.attempt("%tensorscope unhook *.attn").error
    assert kernel.run("%tensorscope unhook").text == "Removed 2 hooks."
    assert not kernel.value("scope.has_hooks")


def test_python_and_magics_share_a_workspace_that_needs_no_variable(kernel):
    kernel.run("ts.load(model[0]);")
    kernel.run("%tensorscope hook attn")
    kernel.run("ts.trace(model, bad);")
    kernel.run("findings = %tensorscope checks\ntrace = %tensorscope run x")
    assert kernel.value("findings.module.tolist(), list(trace.tensors)") == (["0.attn"], ["attn"])


def test_only_the_latest_trace_is_held(kernel):
    kernel.run("import gc, weakref\nold = weakref.ref(ts.trace(model, x))\nts.trace(model, x);")
    assert kernel.value("(gc.collect(), old() is None)[1]")


def test_reloading_keeps_the_workspace_and_adds_nothing_twice(kernel):
    kernel.run("%tensorscope load model;\n%reload_ext tensorscope")
    assert "6 steps" in kernel.run("%tensorscope run x").text
    counts = "len(workspace.listeners), len(get_ipython().Completer.custom_matchers)"
    assert kernel.value(counts) == (1, 1)


def test_help(kernel):
    whole = kernel.run("%tensorscope").text
    assert whole == kernel.run("%tensorscope help").text
    for name in ("load", "hook", "unhook", "run", "checks", "why", "help"):
        one = kernel.run(f"%tensorscope {name} --help").text
        assert one.startswith(f"%tensorscope {name}")
        assert one in whole


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%tensorscope lod model", "no command 'lod'. Did you mean 'load'?"),
        ("%tensorscope run x", "No model is loaded"),
        ("%tensorscope checks", "There is no trace yet"),
        ("%tensorscope checks all", "'all' is not expected"),
        ("%tensorscope why", "No cell has crashed yet"),
        ("%tensorscope load", "Say what to load"),
        ("%tensorscope load modell", "no variable or file called 'modell'. Did you mean 'model'"),
        ("%tensorscope load model.pt2", "There is no file model.pt2"),
        ("%tensorscope load org/name", "write 'hf:org/name'"),
        ("%tensorscope load model.encoder", "no attribute 'encoder'"),
        ("%tensorscope load x", "not Tensor"),
        ("%tensorscope load model --devise cpu", "Did you mean '--device'"),
        ("%tensorscope load model --device --trust", "--device needs a value"),
        ("%tensorscope load model --device tpu", "'tpu' is not a device"),
        ("%tensorscope load model --trust=perhaps", "--trust takes no value"),
        ("ts.load(model)\n%tensorscope hook", "Give at least one pattern"),
        ("ts.load(model)\n%tensorscope hook *.atn", "Did you mean '*.attn'"),
        ("ts.load(model)\n%tensorscope hook 0 --on out", "not 'out'"),
        ("ts.load(model)\n%tensorscope hook 0 --callback len", "A callback takes"),
        ("ts.load(model)\n%tensorscope run badd", "'badd' is not defined. Did you mean 'bad'"),
        ("ts.load(model)\n%tensorscope run x x", "Write the arguments as in a Python call"),
        ("%%tensorscope run x\nmodel(x)", "Commands take one %"),
        ("%%tensorscope --fast\nmodel(x)", "no option --fast"),
        ("%%tensorscope a.b\nmodel(x)", "takes only a name for the trace"),
        ("%%tensorscope --watch a b\nmodel(x)", "takes only a name for the watch"),
        ("%%tensorscope --wach\nmodel(x)", "Did you mean '--watch'"),
        ("%%tensorscope watch\nmodel(x)", "write %%tensorscope --watch"),
        ("%tensorscope --watch", "Start the cell with: %%tensorscope --watch"),
        ("%%tensorscope --no-stop\nmodel(x)", "Add --watch to use --no-stop"),
        ("%%tensorscope --watch model\nmodel(x)", "write --model model"),
        ("%%tensorscope --watch --model modl\nmodel(x)", "Did you mean 'model'"),
        ("%%tensorscope --watch --directory\nmodel(x)", "--directory needs a value"),
        ("%%tensorscope --watch directory={sys.executable}\nmodel(x)", "it is a file"),
        ("%%tensorscope", "the cell body is empty"),
    ],
)
def test_a_mistake_gets_one_line(kernel, cell, message):
    shown = kernel.attempt(cell)
    assert shown.error.startswith("UsageError")
    assert message in shown.stderr
    assert (shown.stderr.count("\n"), shown.traceback) == (1, "")


def test_a_callbacks_error_keeps_its_traceback(kernel):
    kernel.run("def broken(name, tensor, layer):\n    return 1 / layer\nts.load(model)")
    shown = kernel.attempt("%tensorscope hook *.attn --callback broken\n%tensorscope run x")
    assert shown.error.startswith("HookError")
    assert "return 1 / layer" in shown.traceback
    assert "from a callback" in kernel.attempt("%tensorscope why").error


@pytest.mark.parametrize("typed", ["x.npy", "my x.npy", "'my x.npy'", "input=x.npy", "batch.npz"])
def test_run_takes_files_of_inputs(kernel, typed):
    kernel.run("from numpy import save, savez; save('x.npy', x); save('my x.npy', x)")
    kernel.run("savez('batch.npz', input=x)")
    kernel.run(f"%tensorscope load model\ntrace = %tensorscope run {typed}")
    assert kernel.value("torch.equal(trace.output, model(x))")


def test_checks_says_what_was_not_checked(kernel):
    kernel.run("%tensorscope load model\n%tensorscope run x")
    assert "not fully checked" not in kernel.run("%tensorscope checks").text.lower()
    interrupted = kernel.attempt("%%tensorscope\nmodel(x)\nraise KeyboardInterrupt")
    for shown in (interrupted, kernel.run("%tensorscope checks")):
        assert "not fully checked (interrupted)" in shown.text.lower()
        assert "no findings" not in (shown.text + shown.html).lower()


def test_the_sidebar_says_how_to_trust_a_file(kernel):
    kernel.run("torch.jit.trace(model, x).save('my script.pt')")
    with kernel.main_shell() as front_end:
        params = {"source": "my script.pt", "device": "", "dtype": ""}
        request = {"id": "load", "method": "model.load", "params": params}
        front_end.send("comm_msg", comm_id=front_end.open_comm("tensorscope"), data=request)
        reply = front_end.await_message(lambda x: "error" in x["content"].get("data", {}))
    kernel.run(reply["content"]["data"]["error"].split("`")[-2])
    assert kernel.value("torch.equal(current.scope.run(x).output, model(x))")


def test_the_sidebar_runs_what_its_variable_holds_now(kernel):
    kernel.run("from tensorscope.jupyter.panels import model as panel")
    kernel.run("from tensorscope.jupyter.viewer import Viewer")
    kernel.run("panel.load(None, 'model', '', 'float64'); current.scope.hook('0');")
    kernel.run("def shifted(x): return x + 1\nmodel = nn.Sequential(nn.Tanh())")
    kernel.run("panel.start(None, 'x', debug=False)")
    assert kernel.value("torch.equal(current.trace.tensors['0'], x.double().tanh())")
    assert kernel.value("panel.state(Viewer())['source']") == "model"
    assert {"name": "shifted", "kind": "function"} in kernel.value("panel.choices(None)['models']")


def test_the_sidebar_goes_back_to_the_model_as_it_was(kernel):
    kernel.run("from tensorscope.jupyter.panels import model as panel\nts.load(model[0]);")
    kernel.run("for dtype in ('float16', 'float64', ''): panel.load(None, None, '', dtype)")
    assert kernel.value("current.scope.model is model[0]")


@pytest.mark.parametrize("typed", ["x, scale=2, backward=True", "--backward x, scale=2"])
def test_profile_tells_its_options_from_the_models_keywords(kernel, typed):
    kernel.run("%tensorscope load model[0]")
    kernel.run(f"found = %tensorscope profile {typed}, repeats=1")
    assert kernel.value("found.flops, found.backward_flops") == (128, 192)

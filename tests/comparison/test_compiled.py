"""Code under `torch.compile` is judged on what it really computes."""

import copy
import functools
import linecache
import logging

import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.comparison import result_of
from tests.comparison.models import blamed, changed, headline

ONLY_OUTPUTS = "only the outputs of compiled code were compared"
RAN_EAGERLY = "no difference was found, but the candidate's compiled code ran eagerly"


@pytest.fixture(autouse=True)
def fresh_dynamo(monkeypatch):
    # With pytest's handlers on this log, dynamo would write out every graph and guard.
    monkeypatch.setattr(torch._logging._internal, "trace_log", logging.Logger("unheard"))
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Backend:
    """Compiles a graph to itself, with `damage` done to its first result."""

    def __init__(self, damage=lambda y: y):
        self.damage, events = damage, []
        self._note, self._count = events.append, events.count  # where no isolated run resets them

    @property
    def runs(self):
        return self._count("run")

    @property
    def compilations(self):
        return self._count("compilation")

    def __call__(self, graph, inputs):
        self._note("compilation")

        def run(*args):
            self._note("run")
            first, *rest = graph(*args)
            return self.damage(first), *rest

        return run


def swapping(old, new, where=lambda node: True):
    """A backend that compiles one op wrongly."""

    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target == old and where(node):
                node.target = new
        graph.recompile()
        return graph.forward

    return backend


def inside(module):
    return lambda node: str(id(module)) in node.meta.get("nn_module_stack", ())


def silu(x, approximate):
    return nn.functional.silu(x)


def source_of(row):
    return linecache.getline(row.file, row.line).strip()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(8, 8), Inner(), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.inner(self.first(x)))


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(x).tanh()


@pytest.fixture
def model():
    return Layers().eval()


def in_place(model, backend, path=""):
    twin = copy.deepcopy(model)
    twin.get_submodule(path).compile(backend=backend)
    return twin


def function_in_a_lambda(model, backend):
    compiled = torch.compile(lambda x: model.inner(x), backend=backend)
    return lambda x: model.last(compiled(model.first(x)))


WAYS = {
    "wrapper": lambda m, backend: torch.compile(m, backend=backend),
    "method": in_place,
    "wrapped submodule": lambda m, backend: changed(
        m, "", inner=torch.compile(copy.deepcopy(m.inner), backend=backend)
    ),
    "submodule's method": functools.partial(in_place, path="inner"),
    "forward": lambda m, backend: torch.compile(m.forward, backend=backend),
    "function in a lambda": function_in_a_lambda,
    "compiled at each call": lambda m, backend: lambda x: torch.compile(m, backend=backend)(x),
    "scope": lambda m, backend: ts.load(torch.compile(m, backend=backend)),
}


@pytest.mark.parametrize("compiled", WAYS.values(), ids=WAYS)
def test_the_miscompiled_op_is_named(model, x, compiled):
    diff = ts.compare(model, compiled(model, swapping("tanh", "sigmoid")), x)
    assert headline(diff) == "they diverge at inner"
    assert (diff.first.op, source_of(diff.first)) == ("tanh", "return self.norm(x).tanh()")
    assert "The candidate's compiled code gives other values for `tanh`" in diff.first.cause
    assert blamed(diff) == ["inner"]


@pytest.mark.parametrize("way", ["submodule's method", "compiled at each call"])
def test_faithfully_compiled_code_runs_and_agrees(model, x, way):
    backend = Backend()
    diff = ts.compare(model, WAYS[way](model, backend), x)
    assert (headline(diff), backend.compilations) == ("they agree", 2)
    assert diff.table.op.iloc[-1] == "compiled output"


def test_the_rows_have_the_compiled_values(net, x):
    backend = swapping(nn.functional.gelu, silu, inside(net.blocks[1]))
    diff = ts.compare(net, torch.compile(net, backend=backend), x)
    expected = ts.compare(net, changed(net, "blocks.1", act=nn.SiLU()), x).table
    assert blamed(diff) == ["blocks.1.act"]
    errors = (table.groupby("module").rel_error.last() for table in (diff.table[:-1], expected))
    assert next(errors).to_dict() == pytest.approx(next(errors).to_dict())


class Awkward(nn.Module):
    """It writes in place, splits, breaks the graph, and calls one module twice."""

    def __init__(self):
        super().__init__()
        self.inner, self.act = Inner(), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.act(self.inner(x) * 2)
        y[:, 0] = 1
        torch._dynamo.graph_break()
        first, second = self.inner(y).chunk(2, -1)
        first = first.exp()
        first += second.view(x.shape[0], -1, 4)
        return first


def test_ops_are_found_across_graph_breaks_and_writes(x):
    model = Awkward()
    diff = ts.compare(model, torch.compile(model, backend=swapping("exp", "cos"), dynamic=True), x)
    assert list(diff.table.query("status == 'new'").op) == ["exp"]
    assert source_of(diff.first) == "first = first.exp()"


def test_a_fault_that_needs_its_fusion_is_found_with_it(x):
    def is_fused(node):
        return len(node.args[0].users) == 1

    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 2))
    backend = swapping(nn.functional.gelu, silu, is_fused)
    diff = ts.compare(model, torch.compile(model, backend=backend), x)
    assert (blamed(diff), diff.first.op) == (["0"], "gelu")
    assert "`linear` and `gelu` together" in diff.first.cause


@pytest.mark.parametrize("when", [True, False])
def test_a_branch_on_being_compiled_is_named(x, when):
    class Branching(nn.Module):
        def forward(self, x):
            y = x.sin()
            return y * 2 if torch.compiler.is_compiling() == when else y

    model = nn.Sequential(nn.Linear(8, 8), Branching(), nn.Linear(8, 2))
    diff = ts.compare(model, torch.compile(model, backend="eager"), x)
    assert blamed(diff) == ["1"]
    assert "is_compiling" in diff.first.cause


def test_a_compilation_that_is_out_of_date_is_told_from_a_wrong_one(x):
    gain = [1.0]

    @torch.compiler.assume_constant_result
    def read():
        return gain[0]

    def function(x):
        return x * read()

    compiled = torch.compile(function, backend="eager")
    compiled(x)
    gain[0] = 2.0
    diff = ts.compare(function, compiled, x)
    assert headline(diff) == f"they diverge at compiled output; {ONLY_OUTPUTS}"
    assert "out of date" in diff.first.cause


def test_a_backend_that_changes_all_that_it_returns_does_not_frame_the_first_op(model, x):
    def backend(graph, inputs):
        return lambda *args: [y * 1.5 for y in graph(*args)]

    diff = ts.compare(model, in_place(model, backend, "inner"), x)
    assert (blamed(diff), diff.first.op) == (["inner"], "tanh")


def test_code_that_is_right_only_at_its_first_call_does_not_agree(x):
    backend = Backend(lambda y: y * backend.runs)
    diff = ts.compare(torch.sin, torch.compile(lambda x: x.sin(), backend=backend), x)
    assert headline(diff) == "no difference was found, but the candidate is not deterministic"


def test_the_numbers_are_those_of_the_compiled_code(model, x):
    compiled = torch.compile(model, backend=Backend(lambda y: y * 1.5))
    diff = ts.compare(model, compiled, x)
    assert diff.first.abs_error == pytest.approx((model(x) - compiled(x)).abs().max().item())
    assert "The output differs by 50% of its norm" in repr(diff)
    assert ts.compare(model, compiled, x, rtol=0.6).first is None


def test_one_wrong_element_among_many_is_no_rounding():
    backend = Backend(lambda y: y.index_fill(0, torch.tensor([7]), 1.03))
    diff = ts.compare(
        torch.abs, torch.compile(lambda x: x.abs(), backend=backend), torch.ones(10**5)
    )
    assert diff.first.op == "abs"
    assert diff.first.rel_error < diff.first.rtol


def test_casts_that_a_compiler_leaves_out_are_a_difference():
    def function(x):
        return ((x.bfloat16() + 256) - 256).float()

    compiled = torch.compile(function, backend=lambda graph, inputs: lambda x: (x.clone(),))
    assert ts.compare(function, compiled, torch.randn(64, 8)).first is not None


@pytest.mark.parametrize("damage", [lambda y: y[:1], lambda y: y * torch.nan, lambda y: None])
def test_an_output_that_is_ruined_or_missing(model, x, damage):
    first = ts.compare(model, torch.compile(model, backend=Backend(damage)), x).first
    assert (first.status, first.rel_error) == ("new", torch.inf)


def test_two_compiled_sides(model, x):
    good, bad = (torch.compile(model, backend=Backend(y)) for y in (torch.clone, torch.neg))
    assert ts.compare(bad, bad, x).first is None
    assert "The reference's compiled" in ts.compare(bad, good, x).first.cause


def test_a_fault_in_the_source_is_still_located(model, x):
    other = torch.compile(changed(model, "inner.norm", eps=0.1), backend=Backend())
    assert blamed(ts.compare(model, other, x)) == ["inner.norm"]


def test_a_backend_that_fails_is_a_crash(model, x):
    def backend(graph, inputs):
        raise NotImplementedError("no such kernel")

    diff = ts.compare(model, torch.compile(model, backend=backend), x)
    assert (headline(diff), diff.first.op) == ("one side crashed", "compiled run")
    assert "no such kernel" in str(diff.error)


def test_code_that_works_only_without_gradients_is_checked_without(model, x):
    compiled = torch.compile(model, backend=Backend(torch.neg))
    diff = ts.compare(lambda x: model(x).numpy(), lambda x: compiled(x).numpy(), x)
    assert diff.first.rel_error == pytest.approx(2)


def dynamos_caches():
    dynamo = torch._dynamo
    entries = {
        (id(code), id(entry.code))
        for code in filter(None, (x() for x in dynamo.convert_frame.input_codes.seen))
        for entry in dynamo.eval_frame._debug_get_cache_entry_list(code)
    }
    sizes = repr(dict(dynamo.pgo.get_code_state()))
    return entries, sizes, dict(dynamo.utils.counters["stats"]), Awkward.forward.__code__


@pytest.mark.parametrize(
    ("mode", "layout"),
    [
        (torch.enable_grad, torch.clone),
        (torch.no_grad, lambda x: x[:, ::2]),
        (torch.inference_mode, lambda x: x[:1].expand(3, 5, 8)),
    ],
)
def test_it_is_the_users_own_compilation_that_runs(x, mode, layout):
    model, backend = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(8)).eval(), Backend()
    compiled, x = torch.compile(model, backend=backend), layout(x)
    with mode():
        compiled(x)
        assert ts.compare(model, compiled, x).first is None
        compiled(x)
    assert backend.compilations == 2  # the second shows the insides


@pytest.mark.parametrize("kind", [Awkward, lambda: nn.Sequential(Inner())])
def test_dynamos_caches_are_left_as_they_were(x, kind):
    model, backend = kind(), Backend(torch.neg)
    compiled = torch.compile(model, backend=backend)
    for other in (x, x[:, :3]):  # before its first call, and then with another shape
        before = dynamos_caches()
        assert ts.compare(model, compiled, other).first is not None
        assert dynamos_caches() == before
        count = backend.compilations
        assert not torch.equal(compiled(x), model(x))
        assert (backend.compilations == count) == (other is not x)


def test_the_model_and_dynamo_are_left_as_they_were(x):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.drop, self.seen = nn.BatchNorm1d(5), nn.Dropout(), {"sums": []}

        def forward(self, x):
            self.seen["sums"].append(x.sum())
            total.add_(1)
            return self.drop(self.norm(x.mul_(2))) + torch.rand(8, generator=generator)

    def state():
        tensors = [x, total, generator.get_state(), torch.get_rng_state(), *model.buffers()]
        dynamo = torch._dynamo.eval_frame._stance, torch._dynamo.config.get_config_copy()
        return [y.tolist() for y in tensors], len(model.seen["sums"]), dynamo

    model, total, generator, backend = Counting(), torch.zeros(()), torch.Generator(), Backend()
    compiled = torch.compile(model, backend=backend)
    before = state()
    assert ts.compare(model, lambda x: compiled(x), x).first is None
    assert backend.runs > 0
    assert state() == before
    frames = torch._C._dynamo.eval_frame
    assert getattr(frames, "get_bytecode_debugger_callback", lambda: None)() is None
    assert frames.set_guard_complete_hook(None) is None
    assert not torch._dynamo.convert_frame._bytecode_hooks


def test_the_users_stance_holds(model, x):
    backend = Backend(torch.neg)
    with torch.compiler.set_stance("force_eager"):
        diff = ts.compare(model, torch.compile(model, backend=backend), x)
        assert torch._dynamo.eval_frame._stance.stance == "force_eager"
    assert (headline(diff), backend.runs) == (RAN_EAGERLY, 0)
    assert "The output has" not in repr(diff)


def test_a_comparison_does_not_run_into_the_recompile_limit(model, x):
    backend = Backend(torch.neg)
    compiled = torch.compile(model, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=1):
        with torch.no_grad():
            compiled(x)
        assert ts.compare(model, compiled, x).first.module == "last"
        assert torch._dynamo.config.recompile_limit == 1
    count = backend.compilations
    compiled(x[:1])
    assert backend.compilations == count + 1


def test_code_that_dynamo_has_given_up_on_is_not_said_to_agree(model, x):
    compiled = torch.compile(model, backend=Backend(torch.neg))
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(x[0])
        compiled(x)
        assert headline(ts.compare(model, compiled, x)) == RAN_EAGERLY


def test_every_graph_after_a_break_is_compiled(x):
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    backend = Backend()
    assert ts.compare(function, torch.compile(function, backend=backend), x).first is None
    assert backend.compilations == 4


def test_other_random_numbers_are_neither_a_fault_nor_agreement(x):
    def backend(graph, inputs):
        return lambda *args: (torch.rand(1), graph(*args))[1]

    def function(x):
        return nn.functional.dropout(x)

    diff = ts.compare(function, torch.compile(function, backend=backend), x)
    expected = "no difference was found, but the candidate's compiled code could not be checked"
    assert (diff.first, headline(diff)) == (None, expected)
    assert result_of(diff).verdict.level == "warning"
    assert ts.compare(function, torch.compile(function, backend=Backend(torch.neg)), x).first


def test_torchs_own_use_of_the_compiler_is_no_compiled_code(x):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    assert headline(ts.compare(function, function, x)) == "they agree"


def test_a_trace_of_compiled_code_says_that_it_ran_eagerly(model, x):
    traces = ts.trace(model, x), ts.trace(torch.compile(model, backend=Backend(torch.neg)), x)
    assert "the candidate's compiled code ran eagerly" in headline(ts.compare(*traces))

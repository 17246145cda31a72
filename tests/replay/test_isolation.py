"""Whatever is done with a model, it ends as its real calls alone would leave it."""

import contextlib
import io
import itertools
import random
import sys
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.session.postmortem import rerun_crashed_call
from tests.replay.stateful import KINDS, Layer, decayed_weight, everything, seed
from tests.zoo import Lambda, same


def run(scope, x):
    return scope.run(x)


def record(scope, x):
    with scope.record() as trace:
        scope.model(x)
    return trace


def debug(scope, x):
    with scope.debug(x) as dbg:
        last = dbg.resume().position
        return dbg.goto(last // 2).back().resume().trace


REAL_CALLS = [run, record, debug]
OTHERS = {
    "value": lambda scope, trace, x: trace.value(random.Random(0).randrange(len(trace.steps))),
    "output": lambda scope, trace, x: same(trace.value(-1), trace.output),
    "display": lambda scope, trace, x: (repr(trace), trace._repr_html_(), trace.graph),
    "backward": lambda scope, trace, x: trace.backward(),
    "probe": lambda scope, trace, x: scope.probe(x),
    "compare": lambda scope, trace, x: ts.compare(scope, lambda x: x * 2, x),
    "extract": lambda scope, trace, x: trace.extract(outputs=[0]),
}


def build(kinds, through_a_function):
    seed(0)
    model = nn.Sequential(nn.Linear(4, 4), *(KINDS[kind]() for kind in kinds), nn.Linear(4, 2))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    # A builtin method hides the model, so that it is met only as it runs.
    find = {"model": model}.get
    return model, (lambda x: find("model")(x)) if through_a_function else model


@pytest.mark.filterwarnings("ignore::tensorscope.TensorscopeWarning")
@pytest.mark.parametrize("number", range(3 * len(KINDS)))
def test_any_sequence_of_operations_leaves_what_the_plain_calls_would(number):
    draw = random.Random(number)
    kinds = [list(KINDS)[number % len(KINDS)], *draw.sample(list(KINDS), 2)]
    through_a_function, stats = draw.random() < 0.5, draw.random() < 0.5
    x = torch.randn(3, 4)
    x[0, 0] = draw.choice([1, 1, torch.nan])  # a NaN has the findings replay the run
    calls = draw.choices(REAL_CALLS, k=2)

    twin, _ = build(kinds, False)
    expected = [(twin(x).detach(), everything(twin)) for _ in calls]

    model, target = build(kinds, through_a_function)
    scope, traces = ts.load(target, stats=stats), []
    for call, (output, state) in zip(calls, expected, strict=True):
        traces.append(call(scope, x))
        same(traces[-1].output, output)
        for name in draw.choices(list(OTHERS), k=3):
            OTHERS[name](scope, draw.choice(traces), x)
            assert everything(model) == state, (kinds, call.__name__, name)


@pytest.mark.parametrize("kind", KINDS)
def test_each_call_in_a_recording_has_its_own_values(kind):
    x = torch.randn(3, 4)
    twin, _ = build([kind], False)
    expected = [twin(x) for _ in range(3)]
    model, _ = build([kind], False)
    with ts.load(model).record() as trace:
        for _ in expected:
            model(x)
    model(x)
    ends = trace.modules.query("module == ''").stop - 1
    same([trace.value(step) for step in ends], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_watch_that_replays_trains_the_same_weights(kind):
    def train(is_watched):
        model, _ = build([kind], False)
        scope, optimizer = ts.load(model), torch.optim.SGD(model.parameters(), 0.01)
        scope.expect("0", range=(1e8, 1e9))
        with scope.watch() if is_watched else contextlib.nullcontext() as watch:
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(3, 4)).square().mean().backward()
                optimizer.step()
        return everything(model), watch

    with pytest.warns(ts.TensorscopeWarning, match="broke an expectation"):
        state, watch = train(True)
    assert "linear" in set(watch.trace.steps.op), watch.trace.notes
    assert state == train(False)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_explaining_a_crash_runs_nothing_for_good(kind):
    model, _ = build([kind], False)
    model[-1] = nn.Linear(7, 7)
    with pytest.raises(RuntimeError) as raised:
        model(torch.randn(3, 4))
    before = everything(model)
    assert rerun_crashed_call(raised.value).findings()[0].check == "matmul-inner-size"
    assert everything(model) == before


def test_a_functions_own_variables_are_its_state():
    cache, calls = {"keys": []}, 0

    def model(x):
        nonlocal calls
        calls += 1
        cache["keys"].append(x)
        return x * calls + len(cache["keys"])

    trace = ts.trace(model, torch.ones(2, 2))
    model(torch.ones(2, 2))
    same(trace.value(-1), trace.output)
    ts.load(model).probe(torch.ones(2, 2))
    assert (calls, len(cache["keys"])) == (2, 2)


def test_a_scripted_modules_attributes_are_its_state():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    with warnings.catch_warnings(action="ignore"):
        model = torch.jit.script(Counting())
    trace = ts.trace(model, torch.ones(2))
    same(trace.value(-1), torch.ones(2))
    assert model.calls == 1


def test_an_argument_object_and_its_generator_are_left_alone():
    def model(x, options):
        options["seen"].add(len(options["seen"]))
        return x * len(options["seen"]) + torch.randn(2, generator=options["generator"])

    options = {"seen": set(), "generator": torch.Generator().manual_seed(0)}
    trace = ts.trace(model, torch.ones(2), options)
    state = options["generator"].get_state()
    same(trace.value(-1), trace.output)
    assert options["seen"] == {0}
    same(options["generator"].get_state(), state)


CALLS = []


class Logging(nn.Module):
    instances = 0

    def forward(self, x):
        CALLS.append(1)
        type(self).instances += 1
        return x.log()


def test_the_variables_of_hooks_and_methods_are_left_alone():
    CALLS.clear()
    model, outputs, before = Logging(), [], Logging.instances
    model.register_forward_hook(lambda module, args, y: outputs.append(y))
    trace = ts.load(model, stats=False).run(-torch.ones(2))
    assert "log" in trace.findings.details[0]
    trace.value(0)
    ts.load(model).probe(torch.ones(2, 2))
    assert (len(CALLS), len(outputs), Logging.instances) == (1, 1, before + 1)


UNRESTORABLE = {
    "iterator": (itertools.count, next, next),
    "generator": (lambda: (n for n in itertools.count()), next, next),
    "file": (io.StringIO, lambda file: print(file=file), lambda file: file.tell()),
}


@pytest.mark.parametrize(("make", "use", "uses"), UNRESTORABLE.values(), ids=UNRESTORABLE)
@pytest.mark.parametrize("place", ["attribute", "in a dict", "argument"])
def test_what_cannot_be_put_back_is_not_run_again_by_a_display(make, use, uses, place):
    def forward(module, x, given=None):
        use(given or module.held or module.nested["held"])
        return x.log()

    held = make()
    model = Lambda(forward, held=held if place == "attribute" else None, nested={})
    model.nested["held"] = held if place == "in a dict" else None
    trace = ts.load(model, stats=False).run(-torch.ones(2), *[held] * (place == "argument"))
    assert "cannot be put back" in trace.report()
    assert "no findings" not in trace.report()
    assert uses(held) == 1
    assert place == "argument" or held in (model.held, model.nested["held"])


@pytest.mark.parametrize(("make", "use", "uses"), UNRESTORABLE.values(), ids=UNRESTORABLE)
def test_nor_by_a_watch(make, use, uses):
    held = make()
    model = nn.Sequential(nn.Linear(2, 2), Layer(lambda m, x: (use(m.held), x / 0)[1], held=held))
    with pytest.raises(ts.NonFiniteError), ts.load(model).watch() as watch:
        model(torch.ones(2)).sum().backward()
    assert uses(held) == 1
    assert "cannot be put back" in repr(watch)


def test_one_that_the_call_does_not_use_is_no_obstacle():
    model = Lambda(lambda m, x: x.log(), file=io.StringIO(), stream=itertools.count())
    trace = ts.load(model, stats=False).run(-torch.ones(2))
    assert list(trace.findings.op) == ["log"]


def test_a_value_that_was_asked_for_may_write_to_a_file_but_not_use_up_an_iterator():
    logging = Lambda(lambda m, x: (print(file=m.file), x + 1)[1], file=io.StringIO())
    same(ts.trace(logging, torch.ones(1)).value(0), torch.tensor([2.0]))
    streaming = Lambda(lambda m, x: x + next(m.stream), stream=itertools.count())
    with pytest.raises(ts.ReplayError, match="`stream`, which cannot be put back"):
        ts.trace(streaming, torch.ones(1)).value(0)
    assert next(streaming.stream) == 1


@pytest.mark.parametrize("where", ["buffer", "attribute", "out of reach"])
@pytest.mark.parametrize("way", ["value", "probe", "back"])
def test_a_cache_is_copied_a_few_times_however_often_it_is_written(where, way):
    def forward(module, x):
        cache = find(0) if where == "out of reach" else module.cache
        for row in range(len(x)):
            cache[row] = x[row]
            cache[row + 50].zero_()
        return cache[: len(x)] * 2

    cache, x = torch.zeros(1000, 512), torch.randn(40, 512)
    find = [cache].__getitem__
    members = {"buffer": nn.Buffer(cache), "attribute": cache, "out of reach": None}
    scope = ts.load(Lambda(forward, cache=members[where]))
    trace = scope.run(x)
    action = {
        "value": lambda: trace.value(-1),
        "probe": lambda: scope.probe(x, batch_axis=None),
        "back": lambda: scope.debug(x).resume().back().stop(),
    }[way]
    assert bytes_copied(action, at_least=cache.nbytes) <= 12 * cache.nbytes


def bytes_copied(action, at_least):
    sizes = []

    def counting(make):
        def made(*args, **kwargs):
            sizes.append((tensor := make(*args, **kwargs)).nbytes)
            return tensor

        return made

    with pytest.MonkeyPatch.context() as patch:
        for name in ("clone", "new_empty_strided"):
            patch.setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))
        action()
    assert max(sizes) >= at_least
    return sum(size for size in sizes if size >= at_least)


def test_a_tensor_that_was_assigned_a_graph_is_a_leaf_again():
    table, model = torch.zeros(2, 2), nn.Linear(2, 2)
    find = [table].__getitem__
    ts.load(lambda x: find(0).copy_(model(x))).probe(torch.ones(2, 2))
    assert (table.grad_fn, table.sum().item()) == (None, 0)


@pytest.mark.parametrize("name", ["buffer", "attribute", "parameter"])
def test_a_freed_storage_is_never_read(name):
    model, x = nn.Linear(2, 2), torch.ones(3, 2)
    wrap = {"buffer": nn.Buffer, "attribute": torch.clone, "parameter": nn.Parameter}[name]
    model.offloaded = wrap(torch.ones(100_000))
    model.offloaded.untyped_storage().resize_(0)
    scope = ts.load(model)
    trace = scope.run(x)
    same([trace.output, trace.value(0)], [model(x)] * 2)
    assert trace.backward().findings.empty
    assert scope.probe(x).findings.empty
    assert ts.compare(model, model, x).first is None
    same(scope.debug(x).resume().back().resume().output, model(x))


def train_step(fused):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    step(torch.ones(3, 4))
    return step, lambda: everything([model, list(optimizer.state.values())])


def with_state(model):
    return model, lambda: everything(model)


WRITING_WEIGHTS = {
    "max_norm": lambda: with_state(
        Layer(lambda m, x: m.table(x.long().abs()), table=nn.Embedding(9, 4, max_norm=0.1))
    ),
    "decay": lambda: with_state(Layer(decayed_weight, inner=nn.Linear(4, 4))),
    "train step": lambda: train_step(fused=False),
    "fused train step": lambda: train_step(fused=True),
}


@pytest.mark.parametrize("make", WRITING_WEIGHTS.values(), ids=WRITING_WEIGHTS)
def test_a_call_that_writes_to_its_weights_is_probed_and_compared_without_that(make):
    (model, state), x = make(), torch.randn(3, 4)
    before = state()
    assert ts.compare(model, model, x).first is None
    assert state() == before
    ts.load(model).probe(x)
    assert state() == before


def test_a_large_array_that_the_model_writes_to_is_left_alone():
    def model(array):
        array *= 2
        return torch.from_numpy(array).sum(1)

    array = np.ones((2, 300_000), np.float32)
    trace = ts.trace(model, array)
    same(trace.value(-1), trace.output)
    assert ts.compare(model, model, array).first is None
    assert ts.load(model).probe(array).findings.empty
    assert array.max() == 2


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_read_only_map_of_a_file_is_not_written_to(tmp_path):
    np.save(tmp_path / "table.npy", np.full((4, 4), np.nan, np.float32))
    table = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
    model = Lambda(lambda m, x: x + m.table.nan_to_num(), table=table)
    assert ts.compare(model, model, torch.ones(4, 4)).first is None


def test_a_data_set_among_a_functions_variables_does_not_crowd_the_model_out():
    a_data_set, model = [{"label": [n]} for n in range(3000)], KINDS["containers"]()
    scope = ts.load(lambda x: len(a_data_set) * model(x))
    scope.debug(torch.ones(2, 4)).resume().goto(0).resume()
    assert len(model.cache["keys"]) == 1


def test_a_data_set_among_a_functions_variables_is_not_copied():
    images = [torch.ones(100_000) for _ in range(50)]
    copied = bytes_copied(lambda: ts.trace(lambda n: images[n] * 2, 3), at_least=400_000)
    assert copied <= 1 << 20


def test_a_trace_holds_no_global_that_only_shares_its_name_with_a_method():
    variables = {"ts": ts, "x": torch.ones(2, 2)}
    exec("t = ts.trace(lambda x: x.t(), x)", variables)
    first = weakref.ref(variables["t"])
    exec("t = ts.trace(lambda x: x.t(), x)", variables)
    assert first() is None


def test_what_is_too_deep_to_put_back_is_not_run_again_by_a_display():
    def forward(module, x):
        innermost(module.root).append(1)
        return x.log()

    def innermost(node):
        return node if isinstance(node, list) else innermost(node.next)

    root = []
    for _ in range(20):
        root = SimpleNamespace(next=root, stream=sys.stderr)
    trace = ts.load(Lambda(forward, root=root), stats=False).run(-torch.ones(2))
    assert "cannot be put back" in trace.report()
    assert innermost(root) == [1]

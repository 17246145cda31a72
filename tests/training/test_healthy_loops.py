import contextlib
import copy
import gc
import math
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import tensorscope as ts
from tensorscope.api.watch import watch_session_of
from tensorscope.training import history, iterations
from tensorscope.training.history import MetricsHistory
from tests.training import loops
from tests.training.loops import Net, batches


@pytest.mark.parametrize("hooks", [[], ["body.*", "head"], ["*:add"]], ids=str)
@pytest.mark.parametrize("loop", [*loops.UNSCALED, loops.scaling])
def test_the_weights_are_bit_identical_with_and_without_a_watch(loop, hooks):
    model = Net()
    twin, scope = copy.deepcopy(model), ts.load(model)
    for pattern in hooks:
        scope.hook(pattern)
    torch.manual_seed(2)
    loop(twin, batches(4))
    random = torch.get_rng_state()
    torch.manual_seed(2)
    with scope.watch() as watch:
        loop(model, batches(4))
    assert loops.same(model.state_dict(), twin.state_dict())
    assert torch.get_rng_state().equal(random)
    assert watch.trace is None
    assert list(watch.history.index) == list(range(2 if loop is loops.accumulating else 4))
    assert watch.history.notna().all(axis=None)


def test_the_history_has_torchs_own_numbers():
    model, expected = Net(), []
    scope, optimizer = ts.load(model), torch.optim.SGD(model.parameters(), 0.1)
    scope.hook("head")
    with scope.watch() as watch:
        for pair in zip(batches(6)[::2], batches(6)[1::2], strict=True):
            optimizer.zero_grad()
            outputs, total = [], 0
            for x, y in pair:
                outputs.append(model(x))
                loss = F.cross_entropy(outputs[-1], y) / 2
                loss.backward()
                total += loss.item()
            with torch.no_grad():
                model(x * 100)
            both = torch.cat(outputs).detach()
            norms = [loops.norm_of(x.parameters()) for x in (model, model.head, model.body[0])]
            expected.append([total, *norms, both.max().item(), both.std().item()])
            optimizer.step()
    names = ["loss", "grad_norm", "head/grad_norm", "body.0/grad_norm", "head/max", "head/std"]
    found = torch.tensor(watch.history[names].to_numpy())
    torch.testing.assert_close(found, torch.tensor(expected).double(), rtol=1e-5, atol=1e-6)


def test_optimizers_after_one_backward_share_its_row():
    model = Net()
    with ts.load(model).watch() as watch:
        loops.two_optimizers(model, batches(2))
    assert watch.history.grad_norm[1] == pytest.approx(loops.norm_of(model.parameters()))


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_a_scaler_skips_are_no_failures(fused):
    model = Net()
    with ts.load(model).watch() as watch:
        scaler = loops.scaling(model, batches(12, {9: loops.BAD_LOSS}), 2.0**22, fused)
    rows = watch.history
    assert watch.trace is None
    assert rows.skipped.sum() == 22 - math.log2(scaler.get_scale()) > 1
    assert rows.skipped[9]
    assert rows.loss.drop(9).between(0.3, 3).all()  # not the scaled loss
    assert rows.grad_norm[~rows.skipped].between(0.1, 30).all()


def test_a_masked_tensor_given_to_backward_is_no_bad_loss():
    model = nn.Linear(2, 2)
    with ts.load(model).watch() as watch:
        (model(torch.ones(2)) + torch.tensor([0, -math.inf])).backward(torch.tensor([1.0, 0]))
        torch.optim.SGD(model.parameters(), 0).step()
    assert watch.trace is None


def test_a_huge_gradient_is_not_an_infinite_one():
    model = nn.Linear(2, 1)
    with ts.load(model).watch() as watch:
        (model(torch.ones(1, 2)).sum() * 1e30).backward()
        torch.optim.SGD(model.parameters(), 0).step()
    assert watch.history.grad_norm[0] == pytest.approx(3**0.5 * 1e30)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lambda: nn.Embedding(5, 3, sparse=True), torch.tensor([1, 1, 2])),
        (lambda: nn.Linear(2, 3, dtype=torch.cfloat), torch.ones(1, 2, dtype=torch.cfloat)),
        (lambda: nn.Linear(2, 3).bfloat16(), torch.ones(1, 2).bfloat16()),
        (lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), torch.ones(1, 2, 3, 3)),
        (lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), torch.eye(2)),
    ],
    ids=["sparse", "complex", "bfloat16", "channels last", "lazy"],
)
def test_gradients_of_every_kind_are_measured(model, x):
    model = model()
    with ts.load(model).watch() as watch:
        (model(x) + 1).abs().sum().backward()
        torch.optim.SGD(model.parameters(), 0).step()
    gradients = [x.grad.to_dense().abs().double().ravel() for x in model.parameters()]
    assert watch.history.grad_norm[0] == pytest.approx(torch.cat(gradients).norm().item(), 1e-5)


def test_a_long_history_is_bounded_and_keeps_its_spikes():
    rows = MetricsHistory()
    for iteration in range(30_000):
        rows.put(iteration, {"loss": iteration, "grad_norm": 50 if iteration == 777 else 1})
    iterations, cells = rows.table()
    assert len(iterations) <= 2 * history.RECENT
    assert iterations[-history.RECENT :] == list(range(29_000, 30_000))
    assert iterations[0] == 0
    assert 777 in iterations
    assert list(cells[:, 0]) == iterations


def test_nothing_piles_up_in_a_loop_that_keeps_its_graphs_or_never_steps(monkeypatch):
    monkeypatch.setattr(iterations, "MAX_PASSES", 4)
    model, ((x, y),), total = Net(), batches(1), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scope = ts.load(model)
    scope.ignore("g*")  # the loop has these faults on purpose
    with scope.watch() as watch:
        entries = watch_session_of(watch).watcher.log._log.entries
        for _ in range(50):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            total += loss
        assert len(list(entries)) < 25
        for _ in range(50):
            model(x).sum()
        assert len(list(entries)) < 25
        for _ in range(50):
            model(x).sum().backward()
        assert len(list(entries)) < 25
    assert len(list(entries)) == 0


def test_calls_share_their_copies_of_unchanged_state():
    model, hidden = nn.Linear(4, 4), torch.zeros(2, 4)
    model.register_buffer("table", torch.zeros(1 << 20))
    model.bank = [torch.zeros(1 << 18) for _ in range(4)]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ts.load(model).watch() as watch:
        for _ in range(20):
            hidden = model(hidden)
        held = sum(x.size for x in watch_session_of(watch).watcher.log._log.entries)
        hidden.sum().backward()
        optimizer.step()
    assert held // (1 << 20) == 8


def test_a_watch_holds_no_activation_and_no_model_that_the_loop_drops():
    def fold():
        model = Net()
        loops.plain(model, batches(2))
        return weakref.ref(model(batches(1)[0][0])), weakref.ref(model.head.weight)

    with ts.load(lambda: None).watch() as watch:
        output, dropped = fold()
        assert output() is None
        Net()  # an audit that is still recording ends as the next model is built
        gc.collect()
        assert dropped() is None
    assert "model.head/grad_norm" in watch.history


def test_other_threads_and_loader_processes_are_left_alone():
    model, other = Net(), Net()
    with ts.load(model).watch() as watch:
        thread = threading.Thread(target=loops.plain, args=(other, batches(3, {1: loops.BAD_LOSS})))
        thread.start()
        thread.join()
        loops.plain(model, DataLoader(batches(2), batch_size=None, num_workers=1))
    assert other.head.weight.isnan().all()
    assert len(watch.history) == 2


def test_traces_modes_and_watches_can_be_used_inside_a_watch():
    model = Net()
    scope = ts.load(model)
    with scope.watch() as outer:
        with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
            loops.plain(model, batches(2))
        assert scope.run(batches(1)[0][0]).steps.op.iloc[-1] == "linear"
        with scope.watch() as inner:
            loops.plain(model, batches(3))
        loops.plain(model, batches(2))
    assert (len(outer.history), len(inner.history)) == (4, 3)


def test_compiled_code_stays_compiled_and_is_compiled_once():
    graphs, model = [], Net()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with pytest.raises(ts.TensorscopeError), ts.load(model).watch() as watch:
        loops.plain(compiled, batches(4, {3: loops.BAD_GRADIENT}))
    assert len(graphs) == 1
    assert list(watch.trace.findings.op) == ["sqrt"]


def test_an_error_that_the_loop_catches_is_no_failure():
    model = Net()
    with ts.load(model).watch() as watch:
        with contextlib.suppress(RuntimeError):
            model(torch.ones(6, 5))
        loops.plain(model, batches(2))
    assert watch.trace is None


def test_a_watch_that_saw_too_little_says_so():
    model = Net()
    with pytest.warns(ts.TensorscopeWarning, match="never called"), ts.load(Net()).watch():
        loops.plain(model, batches(1))
    with pytest.warns(ts.TensorscopeWarning, match="No optimizer"), ts.load(model).watch():
        model(batches(1)[0][0]).sum().backward()


def test_a_model_that_is_called_only_under_compile_counts_as_called():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss = torch.compile(lambda x: model(x).square().mean(), backend="eager")
    with ts.load(model).watch() as watch:
        loss(torch.ones(3, 4)).backward()
        optimizer.step()
    assert repr(watch).startswith(
        "Watch of Linear: 1 iteration, not fully checked (too few updates)."
    )


def test_a_loop_whose_every_step_was_skipped_is_no_all_clear():
    model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (  # noqa: PT031
        pytest.warns(ts.TensorscopeWarning, match="skipped every step"),
        ts.load(model).watch() as watch,
    ):
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale((model(torch.ones(3, 4)) * 0).sqrt().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert "not fully checked" in repr(watch).splitlines()[0]


def one_adam_step(model):
    with ts.load(model).watch() as watch:
        model(torch.zeros(3, 4, dtype=model.weight.dtype)).relu().sum().backward()
        torch.optim.Adam(model.parameters()).step()
    return repr(watch).splitlines()[0]


def test_weights_that_the_last_step_spoiled_are_no_all_clear():
    with pytest.warns(ts.TensorscopeWarning, match="left NaN or inf in `weight`"):
        assert ", 1 error, " in one_adam_step(nn.Linear(4, 2).half())  # its eps rounds to 0


def test_a_weight_that_held_a_mask_from_the_start_is_not_spoiled():
    model = nn.Linear(4, 2)
    model.bias.data[0] = -torch.inf
    assert one_adam_step(model).endswith("1 iteration, not fully checked (too few updates).")


def test_misuse_is_refused_before_the_loop_starts(tmp_path):
    scope = ts.load(Net())
    (tmp_path / "file").touch()
    with pytest.raises(ts.UsageError, match="it is a file"), scope.watch(tmp_path / "file"):
        pass
    with pytest.raises(ts.UsageError, match="Expected a path"):
        scope.watch(False)
    with pytest.raises(ts.UsageError, match="inside a trace"), scope.record(), scope.watch():
        pass
    with pytest.raises(ts.UsageError, match="entered once"), scope.watch() as watch, watch:
        pass

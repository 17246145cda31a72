import copy
import inspect
import math
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.training import replay_log
from tests.saved.sameness import assert_same_views
from tests.training import loops
from tests.training.loops import BAD_GRADIENT, BAD_LOSS, Net, batches

CAUSES = {BAD_LOSS: ("nonfinite", "log"), BAD_GRADIENT: ("nonfinite-gradient", "sqrt")}


def failure(model, loop, error=FloatingPointError, directory=None):
    with pytest.raises(error) as caught, ts.load(model).watch(directory) as watch:
        loop()
    return watch, caught.value


def one_step(model, loss):
    """`loss` is a function of a batch."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return lambda: (loss(*batches(1)[0]).backward(), optimizer.step())


def first(watch):
    return watch.trace.findings.iloc[0]


@pytest.mark.parametrize("poison", CAUSES)
@pytest.mark.parametrize("loop", loops.UNSCALED)
def test_the_op_is_named_before_the_weights_are_spoiled(loop, poison):
    model = Net()
    twin = copy.deepcopy(model)
    torch.manual_seed(2)
    loop(twin, batches(2))
    torch.manual_seed(2)
    watch, error = failure(model, lambda: loop(model, batches(6, {2: poison})))
    (found,) = watch.trace.findings.itertuples()
    assert (found.check, found.op, found.module) == (*CAUSES[poison], "gate")
    assert found.file == loops.__file__
    assert loops.same(loops.weights(model), loops.weights(twin))
    iteration = 1 if loop is loops.accumulating else 2
    assert watch.history.index[-1] == iteration
    assert isinstance(error, ts.TensorscopeError)
    assert f"Iteration {iteration} failed" in str(error)
    assert found.op in str(error)
    assert f"the loss was {watch.history.loss[0]:.4g}" in watch.trace.notes[-1]


@pytest.mark.parametrize("poison", CAUSES)
@pytest.mark.parametrize("loop", loops.UNSCALED)
def test_without_stopping_the_loop_runs_on_as_if_unwatched(loop, poison):
    model = Net()
    twin = copy.deepcopy(model)
    torch.manual_seed(2)
    loop(twin, batches(4, {1: poison}))
    random = torch.get_rng_state()
    torch.manual_seed(2)
    with pytest.warns(ts.TensorscopeWarning) as told, ts.load(model).watch(stop=False) as watch:
        loop(model, batches(4, {1: poison}))
    assert len(told) == 1
    assert first(watch).op == CAUSES[poison][1]
    assert loops.same(model.state_dict(), twin.state_dict())
    assert torch.get_rng_state().equal(random)


def test_the_replay_has_the_loops_batch_randomness_buffers_and_counters():
    class Restless(Net):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x.mul_(2)) + self.body[1].running_mean[:3] * self.calls

    model, outputs = Restless(), []
    model.calls = 0

    def loss(x, y):
        outputs.append(model(x))
        torch.rand(3)
        outputs.append(F.dropout(outputs[0], 0.5))
        return outputs[1].sum() * math.nan

    watch, _ = failure(model, one_step(model, loss))
    assert watch.trace.output.equal(outputs[0])
    assert model.calls == 1
    assert model.body[1].num_batches_tracked == 1
    dropped = watch.trace.steps.query("op == 'dropout'").index[-1]
    assert watch.trace.steps["mean"][dropped] == pytest.approx(outputs[1].mean().item())


def test_state_that_is_written_through_data_between_calls_is_replayed_as_it_was():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.table[0].log()

    model = Scaled(2, 2)
    model.table = torch.full((1 << 16,), 2.0)

    def loop():
        hidden = model(torch.ones(2))
        model.table.data.neg_()
        model(hidden).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    assert first(failure(model, loop)[0]).op == "log"


def test_a_loss_outside_the_model_is_explained_at_its_own_line():
    model = Net()

    def loss(x, y):
        errors, mask = F.cross_entropy(model(x), y, reduction="none"), y > 5
        return (errors * mask).sum() / mask.sum()

    found = first(failure(model, one_step(model, loss))[0])
    assert (found.check, found.op, found.module, found.file) == ("nonfinite", "div", "", __file__)
    assert found.line == inspect.getsourcelines(loss)[1] + 2


def test_a_bad_gradient_from_the_loss_is_explained():
    model = Net()
    watch, _ = failure(model, one_step(model, lambda x, y: (model(x) * 0).pow(0.5).sum()))
    assert (first(watch).check, first(watch).op) == ("nonfinite-gradient", "pow")
    assert set(watch.trace.gradients.status) == {"nonfinite"}


def test_writes_through_views_in_the_loss_are_replayed():
    model = Net()

    def loss(x, y):
        logits = model(x) * 1
        logits[:, 0].div_(0)
        return logits.sum()

    assert first(failure(model, one_step(model, loss))[0]).op == "div_"


def test_a_loss_that_leaves_the_model_in_an_attribute_is_followed():
    class Variational(Net):
        def forward(self, x):
            self.divergence = (self.head.weight * 0).sqrt().sum()
            return super().forward(x)

    model = Variational()
    watch, _ = failure(model, one_step(model, lambda x, y: model(x).sum() + model.divergence))
    assert (first(watch).check, first(watch).op) == ("nonfinite-gradient", "sqrt")


def test_a_function_that_cannot_be_replayed_is_admitted():
    class Through(torch.autograd.Function):
        forward = staticmethod(lambda context, x, function: function(x))
        backward = staticmethod(lambda context, gradient: (gradient, None))

    model, x = Net(), batches(1, {0: BAD_LOSS})[0][0]
    step = one_step(model, lambda *_: Through.apply(model(x), torch.round).sum())
    watch, _ = failure(model, step)
    assert "log" in set(watch.trace.findings.op)
    assert any("ThroughBackward" in note for note in watch.trace.notes)


def test_a_generator_is_replayed_although_the_discriminator_has_stepped_since():
    generator, critic = Net(), nn.Linear(3, 1)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in (critic, generator)]

    def loop():
        for x, _ in batches(3, {2: BAD_GRADIENT}):
            fake = generator(x)
            for optimizer, shown in zip(optimizers, (fake.detach(), fake), strict=True):
                optimizer.zero_grad()
                critic(shown).mean().backward()
                optimizer.step()

    watch, _ = failure(generator, loop)
    assert (first(watch).op, len(watch.history)) == ("sqrt", 6)
    assert "critic" in set(watch.trace.modules.module)


def test_a_gradient_penalty_is_replayed():
    model = nn.Sequential(nn.Linear(4, 1), nn.ReLU())
    nn.init.constant_(model[0].bias, -100)

    def loss(x, y):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().sum().sqrt()

    assert first(failure(model, one_step(model, loss))[0]).op == "sqrt"


def test_a_bad_batch_is_blamed_on_the_input():
    model = Net()
    data = batches(3, {1: math.nan})
    watch, _ = failure(model, lambda: loops.plain(model, data))
    assert (first(watch).check, first(watch).origin) == ("nonfinite-source", "input")


@pytest.mark.parametrize(("poison", "iteration"), [(BAD_LOSS, 2), (BAD_GRADIENT, 4)])
def test_a_fault_that_a_scaler_cannot_cure_is_a_failure(poison, iteration):
    model, data = Net(), batches(9, dict.fromkeys(range(9), poison))
    watch, error = failure(model, lambda: loops.scaling(model, data, 1, backoff_factor=0.1))
    assert first(watch).op == CAUSES[poison][1]
    assert watch.history.index[-1] == iteration
    assert "has not cured it" in str(error)


def test_a_fault_that_no_replay_shows_is_still_reported():
    model = Net()

    def loop():
        model(batches(1)[0][0]).sum().backward()
        model.head.bias.grad[0] = math.inf
        torch.optim.SGD(model.parameters(), 0.1).step()

    watch, _ = failure(model, loop)
    assert "`head.bias`" in first(watch).details
    assert "did not show the fault" in watch.trace.report()


def test_past_the_limit_on_batches_the_fault_is_reported_without_a_replay(monkeypatch):
    monkeypatch.setattr(replay_log, "MAX_HELD", 200)
    model = Net()
    watch, _ = failure(model, lambda: loops.accumulating(model, batches(2, {0: BAD_LOSS})))
    assert first(watch).details == "The loss is NaN."
    assert "not kept" in watch.trace.notes[-1]


def test_a_loss_that_no_step_follows_is_checked_at_the_end():
    model, x = Net(), batches(1, {0: BAD_LOSS})[0][0]
    assert first(failure(model, lambda: model(x).sum().backward())[0]).op == "log"


def _overwriting(model, x, y):
    probabilities = model(x).sigmoid()
    probabilities += 1
    return probabilities.sum()


def _evaluating(model, x, y):
    with torch.no_grad():
        model.eval()(x[:, :3])


CRASHES = {
    "model": (lambda model, x, y: model(x[:, :3]), "linear", "body.0"),
    "evaluation": (_evaluating, "linear", "body.0"),
    "loss": (lambda model, x, y: F.cross_entropy(model(x), y + 3), "cross_entropy", ""),
    "loss module": (
        lambda model, x, y: nn.NLLLoss()(model(x).T, y),
        "nll_loss",
        "NLLLoss",
    ),
    "backward": (_overwriting, "sigmoid", ""),
    "no scalar": (lambda model, x, y: model(x), "backward", ""),
}


@pytest.mark.parametrize("stop", [True, False])
@pytest.mark.parametrize("crash", CRASHES)
def test_an_exception_is_explained_and_goes_on_unchanged(crash, stop, tmp_path):
    (loss, op, module), model = CRASHES[crash], Net()
    step = one_step(model, lambda x, y: loss(model, x, y))
    with pytest.raises((RuntimeError, IndexError, ValueError)) as unwatched:
        step()
    with pytest.raises(unwatched.type) as caught, ts.load(model).watch(tmp_path, stop) as watch:
        step()
    assert str(caught.value) == str(unwatched.value)
    ours, theirs = (traceback.extract_tb(x.tb)[1:] for x in (caught, unwatched))
    assert ours[-1] == theirs[-1]
    assert not any("tensorscope/" in frame.filename for frame in ours)
    assert (first(watch).op, first(watch).module) == (op, module)
    assert first(watch).file in (__file__, loops.__file__)
    assert watch.trace.error is caught.value
    assert str(watch.path) in caught.value.__notes__[0]
    assert_same_views(ts.open(watch.path), watch.trace)


def test_the_loops_own_check_shows_the_nan_behind_it():
    model, x = Net(), batches(1, {0: BAD_LOSS})[0][0]

    def loop():
        loss = model(x).sum()
        if loss.isnan():
            raise ValueError("diverged")

    findings = failure(model, loop, ValueError)[0].trace.findings
    assert "ValueError: diverged" in "".join(findings.details)
    assert "log" in set(findings.op)


def test_an_error_far_from_any_tensor_has_a_trace_too():
    watch, error = failure(Net(), lambda: {}["labels"], KeyError)
    assert (first(watch).check, first(watch).file) == ("unexplained", __file__)
    assert watch.trace.error is error


def test_a_loop_that_catches_the_failure_is_kept_from_the_next_one_too():
    model, caught = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ts.load(model).watch() as watch:
        for x, _ in batches(5, {1: BAD_LOSS, 3: BAD_GRADIENT}):
            optimizer.zero_grad()
            model(x).sum().backward()
            try:
                optimizer.step()
            except FloatingPointError as error:
                caught.append(str(error)[:18])
    assert caught == ["Iteration 1 failed", "Iteration 3 failed"]
    assert (first(watch).op, len(watch.history)) == ("log", 5)
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_an_interrupt_is_no_failure():
    def loop():
        raise KeyboardInterrupt

    assert failure(Net(), loop, KeyboardInterrupt)[0].trace is None


def test_each_failure_gets_a_file_of_its_own(tmp_path):
    folder = tmp_path / "new" / "failures"
    for _ in range(2):
        model = Net()
        data = batches(3, {2: BAD_GRADIENT})
        watch, error = failure(model, lambda: loops.plain(model, data), directory=folder)  # noqa: B023
    names = {"iteration-2-rank-0.tscope", "iteration-2-rank-0-2.tscope"}
    assert {path.name for path in folder.iterdir()} == names
    assert str(watch.path) in str(error)
    assert_same_views(ts.open(watch.path), watch.trace)
    assert run_of(ts.open(watch.path)).provenance.iteration == 2


def test_a_failure_that_cannot_be_saved_is_still_raised(tmp_path):
    model, folder = Net(), tmp_path / "failures"

    def loop():
        folder.rmdir()
        folder.touch()
        loops.plain(model, batches(1, {0: BAD_LOSS}))

    watch, error = failure(model, loop, directory=folder)
    assert "could not be saved" in str(error)
    assert (watch.path, first(watch).op) == (None, "log")


def test_the_replay_has_the_autocast_that_the_loop_had():
    model = torch.nn.Linear(2, 1)

    def loop():
        with torch.autocast("cpu", torch.float16):
            model(torch.full((1, 2), 1e6)).sum().backward()

    watch, _ = failure(model, loop)
    assert watch.trace.steps.set_index("op").dtype["linear"] == "float16"
    assert first(watch).op == "linear"


def test_the_model_need_not_be_known_in_advance():
    with pytest.raises(FloatingPointError), ts.load(lambda: None).watch() as watch:
        loops.plain(Net(), batches(3, {1: BAD_LOSS}))
    assert (first(watch).op, first(watch).module) == ("log", "model.gate")


@pytest.fixture
def process_group():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("corner", "check", "module"),
    [(BAD_LOSS, "nonfinite", "gate"), (math.nan, "nonfinite-source", "")],
)
def test_where_replay_is_unsafe_the_modules_are_recorded(
    process_group, corner, check, module, tmp_path
):
    model, calls = Net(), []
    model.register_forward_pre_hook(lambda *_: torch.distributed.all_reduce(torch.ones(1)))
    model.register_forward_hook(lambda *_: calls.append(1))
    watch, _ = failure(
        model, lambda: loops.plain(model, batches(3, {1: corner})), directory=tmp_path
    )
    assert len(calls) == 2
    assert (first(watch).check, first(watch).module) == (check, module)
    assert watch.trace.modules.set_index("module").nan["head"] == 18
    assert "collective" in watch.trace.report()
    assert_same_views(ts.open(watch.path), watch.trace)

"""Edits by hand and by callback, and how they fare when the pass goes back."""

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.stepping.models import same


def chain(x):
    return ((x + 1) * 2 + 3) * 4


def by_assignment(dbg):
    dbg.output = dbg.output * 0


def in_place(dbg):
    with torch.inference_mode(dbg.output.is_inference()):
        dbg.output.zero_()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [by_assignment, in_place])
@pytest.mark.parametrize(("back_to", "expected"), [(3, 12), (2, 12), (1, 12), (0, 28)])
def test_an_edit_lasts_until_the_pass_goes_back_before_it(mode, edit, back_to, expected):
    with mode():
        dbg = ts.load(chain).debug(torch.ones(())).step()
    edit(dbg)
    assert "[edited]" in repr(dbg)
    assert dbg.resume().output == 12
    assert dbg.goto(back_to).resume().output == expected
    assert dbg.trace.value(3) == expected


def test_an_edit_of_a_module_is_still_ahead_at_its_last_op():
    dbg = ts.load(nn.Sequential(nn.Softplus(), nn.Tanh())).debug(torch.ones(1))
    dbg.break_at("0")
    by_assignment(dbg.resume())
    assert "[edited]" in repr(dbg.step())
    assert dbg.back().output != 0
    assert ("[edited]" in repr(dbg), "[edit ahead]" in repr(dbg)) == (False, True)
    assert dbg.step().output == 0
    assert ("[edited]" in repr(dbg), "[edit ahead]" in repr(dbg)) == (True, False)


def test_editing_an_in_place_op_reaches_the_tensor_that_it_wrote_to():
    def model(x):
        y = x + 1
        y.mul_(2)
        return y + 1

    dbg = ts.load(model).debug(torch.ones(1)).step()
    dbg.output = torch.tensor([9.0])
    assert dbg.resume().output == dbg.goto(2).resume().output == 10


@pytest.mark.parametrize("whole", [False, True])
def test_a_tuple_takes_a_tuple_or_its_first_tensor(whole):
    rnn, x = nn.GRU(2, 2), torch.randn(3, 2)
    dbg = ts.load(rnn).debug(x).out()
    states, last = dbg.output
    with pytest.raises(ts.UsageError, match="holds 2 tensors, and this tuple holds 1"):
        dbg.output = (states,)
    dbg.output = (states * 0, last) if whole else states * 0
    same(dbg.resume().output, (states * 0, rnn(x)[1]))


def test_gradients_flow_through_an_edit():
    x = torch.ones((), requires_grad=True)
    dbg = ts.load(chain).debug(x)
    dbg.output = dbg.output * 5
    dbg.resume().output.backward()
    assert x.grad == 40


def test_callbacks_fire_once_and_their_edits_are_repeated(net, x):
    scope, fired = ts.load(net), []
    scope.hook("*.fc", lambda name, t, layer: fired.append(layer) or t + torch.randn(4))
    scope.hook("*:dropout", lambda name, t, layer: t * 2, on="input")
    scope.hook("*.drop")
    dbg = scope.debug(x).goto(9).goto(2).resume()
    first = dbg.output
    same(dbg.goto(1).resume().output, first)
    assert fired == [0, 1, 2]
    assert len(dbg.trace.tensors) == 3
    assert not any("callbacks fired again" in note for note in dbg.trace.notes)


def test_callbacks_fire_again_after_an_edit_and_the_debugger_says_so(net, x):
    scope, fired = ts.load(net), []
    scope.hook("*.fc", lambda name, t, layer: fired.append(layer))
    dbg = scope.debug(x).resume().goto(5)
    by_assignment(dbg)
    dbg.resume()
    assert fired == [0, 1, 2, 1, 2]
    assert "callbacks fired again" in repr(dbg)


def test_a_hook_added_while_paused_fires_from_there_on(net, x):
    scope, fired = ts.load(net), []
    dbg = scope.debug(x).resume().goto(5)
    scope.hook("*.fc", lambda name, t, layer: fired.append(layer))
    dbg.resume().goto(0).resume()
    assert fired == [1, 2]


def test_a_failing_callback_is_raised_as_the_hooks(net, x):
    scope = ts.load(net)
    scope.hook("*.drop", lambda name, t, layer: 1 / 0)
    dbg = scope.debug(x)
    with pytest.raises(ts.HookError, match="ZeroDivisionError"):
        dbg.resume()
    assert (dbg.done, dbg.trace.error) == (True, None)


def test_an_edit_at_a_return_survives_going_back_to_its_own_position():
    dbg = ts.load(nn.Sequential(nn.Tanh(), nn.Sigmoid())).debug(torch.ones(())).out()
    by_assignment(dbg)
    assert dbg.step().back().resume().output == 0.5


def test_an_in_place_op_refuses_another_shape():
    dbg = ts.load(lambda x: x.add_(1) * 2).debug(torch.ones(2))
    with pytest.raises(ts.UsageError, match=r"in place to a tensor of shape \(2,\)"):
        dbg.output = torch.ones(3)
    assert dbg.resume().output.tolist() == [4, 4]


def test_an_edit_over_the_budget_refuses_a_replay_before_anything_is_lost():
    scope = ts.load(chain)
    scope.budget = 1
    dbg = scope.debug(torch.ones(())).step()
    by_assignment(dbg)
    with pytest.raises(ts.ReplayError, match="did not fit"):
        dbg.goto(3).back()
    assert (dbg.position, dbg.output) == (3, 12)
    assert dbg.goto(0).resume().output == 28

"""Makes a journal's calls again under a tracer, and leaves the loop's state as it was."""

import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from tensorscope.errors import ReplayError
from tensorscope.record.steps import NOWHERE, Step
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.internals import (
    autograd_number,
    next_autograd_number,
    no_torch_function,
)
from tensorscope.torch_compat.nesting import main_tensors, mapped
from tensorscope.torch_compat.process_groups import no_collectives
from tensorscope.tracing.backward import Seeds, without_reentrant_checkpoints
from tensorscope.tracing.observer import Arguments, Observer
from tensorscope.tracing.ops import Op, identify
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.replay_log import Entry, Inner, Output, Recipe, Slot, outputs_of


class LogReplay(Observer):
    """The modules stay as they were at their calls until `undo` closes: checkpointing runs them
    again in a backward pass."""

    def __init__(self, goal: Entry, undo: ExitStack) -> None:
        self._undo = undo
        entries = goal.ancestry()
        states = [x.recipe.state for x in entries if x.recipe and x.recipe.state]
        undo.enter_context(no_collectives(module for state in states for module in state.members()))
        self._recipes = {entry: _usable(entry) for entry in entries}
        self._tensors: dict[Output | Inner, torch.Tensor] = {}
        self._wanted: set[Output | Inner | None] = set()
        for recipe in self._recipes.values():
            mapped(recipe.arguments, Slot, lambda slot: self._wanted.add(slot.source))
        self._entry, self._first_node, self._here = goal, 0, NOWHERE

    def run(self, tracer: Tracer) -> Seeds:
        """If the goal is a backward pass, return what it was given. That pass is not run."""
        self._here = users_site(sys._getframe())
        self._undo.callback(RngState.now().restore)
        self._undo.enter_context(without_reentrant_checkpoints())
        for entry, recipe in self._recipes.items():
            self._entry, tracer.paused = entry, True
            with recipe.modes.entered():
                arguments = self._prepare(tracer, recipe)
                if recipe.target is torch.autograd.backward:
                    return list(arguments[0])
                self._first_node = next_autograd_number()
                result = _call(tracer, recipe.target, arguments)
            tracer.paused = True
            for position, tensor in enumerate(outputs_of(recipe.target, arguments, result)):
                self._keep(Output(entry, position), tensor)
        return []

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if step.site == self._here:  # the user's line that made this call has long returned
            step.site = self._entry.site

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        with no_torch_function():
            for tensor in main_tensors(result):
                if (node := tensor.grad_fn) is not None:
                    offset = autograd_number(node) - self._first_node
                    self._keep(Inner(self._entry, offset, node.name(), tensor.output_nr), tensor)
        return result

    def _keep(self, source: Output | Inner, tensor: torch.Tensor) -> None:
        if source in self._wanted:
            self._tensors[source] = tensor

    def _prepare(self, tracer: Tracer, recipe: Recipe) -> Arguments:
        if recipe.state is not None:
            self._undo.enter_context(recipe.state.borrowed())
        for module, attributes in recipe.attributes:
            vars(module).update(attributes)
        filled: dict[Slot, torch.Tensor] = {}

        def fill(slot: Slot) -> torch.Tensor:
            if slot not in filled:
                filled[slot] = self._filled(tracer, slot)
            return filled[slot]

        arguments: Arguments = mapped(recipe.arguments, Slot, fill, copy_all=True)
        if recipe.rng is not None:
            recipe.rng.restore()
        return arguments

    def _filled(self, tracer: Tracer, slot: Slot) -> torch.Tensor:
        if slot.source is not None and slot.source in self._tensors:
            return self._tensors[slot.source]
        if slot.saved is None:
            raise ReplayError("A call returned fewer tensors than it had in the loop.")
        if not slot.unseen:
            return slot.saved.restored()
        tracer.record.note(
            f"A tensor was made out of the watch's sight, by {slot.unseen}. The replay takes it "
            "as an input, and gradients stop there."
        )
        return slot.saved.restored().detach().requires_grad_().clone()


def _usable(entry: Entry) -> Recipe:
    if entry.recipe is None:
        raise ReplayError("Its inputs were not kept.")
    if entry.recipe.is_stale:
        raise ReplayError("The weights have changed since its forward pass.")
    return entry.recipe


def _call(tracer: Tracer, target: Any, arguments: Arguments) -> Any:
    if not isinstance(target, nn.Module):
        return tracer.run_op(identify(target), target, arguments, sys._getframe())
    tracer.paused = False
    return tracer.run(target, *arguments)

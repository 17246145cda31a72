"""Values that the user replaced during a run, kept so that a replay needs no callback."""

from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.errors import ReplayError
from tensorscope.hooks.kept import Budget
from tensorscope.record.notation import bytes_text
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.internals import no_torch_function, version
from tensorscope.torch_compat.nesting import main_tensors, with_main_tensor
from tensorscope.torch_compat.wrappers import untransformed
from tensorscope.tracing.tracer import Tracer


@dataclass(frozen=True)
class Edit:
    """One tensor that the user replaced, or wrote to in place."""

    position: int  # among the tensors at that point
    tensor: torch.Tensor | None  # None if it did not fit in the budget
    in_place: bool
    requires_grad: bool
    rng: RngState  # a callback may have drawn noise


class Edits:
    """Makes the edits of one run, and keeps them for its replays.

    Attributes:
        made: By the number of steps that had run, the point's name and its side.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.made: dict[tuple[int, str, str], list[Edit]] = {}

    def make(
        self, tracer: Tracer, name: str, side: str, payload: Any, position: int, new: torch.Tensor
    ) -> tuple[Any, Edit]:
        """The payload with `new` in it. `new` may be the old tensor, edited in place."""
        old = main_tensors(payload)[position]
        edit = Edit(position, self._budget.copy(new), new is old, new.requires_grad, RngState.now())
        self._note(tracer, name, side, edit)
        tracer.replace(old, new, name)
        return with_main_tensor(payload, position, new), edit

    def remake(self, tracer: Tracer, name: str, side: str, payload: Any, edit: Edit) -> Any:
        """Make an edit of an abandoned run part of this one."""
        self._note(tracer, name, side, edit)
        if edit.requires_grad:
            tracer.record.note("Gradients stop at values that were replaced before going back.")
        return self._apply(tracer, name, payload, edit)

    def repeat(self, tracer: Tracer, step_count: int, name: str, side: str, payload: Any) -> Any:
        """In a replay of this run, make whatever edits were made at this point."""
        for edit in self.made.get((step_count, name, side), ()):
            payload = self._apply(tracer, name, payload, edit)
        return payload

    def _note(self, tracer: Tracer, name: str, side: str, edit: Edit) -> None:
        self.made.setdefault((len(tracer.record.steps), name, side), []).append(edit)
        tracer.record.note("Values were replaced, so the output is not the plain model's.")

    def _apply(self, tracer: Tracer, name: str, payload: Any, edit: Edit) -> Any:
        if edit.tensor is None:
            raise ReplayError(
                f"The value that replaced {name!r} did not fit in the budget of "
                f"{bytes_text(self._budget.limit)}, so the run cannot be replayed."
            )
        old = main_tensors(payload)[edit.position]
        if edit.in_place:
            new = old.copy_(edit.tensor)
        else:
            new = edit.tensor.clone().requires_grad_(edit.requires_grad).clone()  # not a leaf
        edit.rng.restore(RngState.now())
        tracer.replace(old, new, name)
        return with_main_tensor(payload, edit.position, new)


class WriteDetector:
    """Tells whether the user's code has written to a tensor since this was made."""

    def __init__(self, tensor: torch.Tensor, by_value: bool = False) -> None:
        """`by_value` costs a copy, and also finds a write through `.data` or NumPy."""
        self._tensor, self._version = tensor, version(tensor)
        # An inference tensor counts no writes, so only a copy can show one.
        comparable = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
        if by_value:  # `allclose` must be there for it, and be no collective
            is_plain = type(tensor) is torch.Tensor and untransformed(tensor) is tensor
            by_value = is_plain and tensor.is_floating_point() and tensor.itemsize > 1
        is_copied = comparable and (by_value or tensor.is_inference())
        self._copy = tensor.detach().clone() if is_copied else None

    def written(self) -> bool:
        if version(self._tensor) != self._version:
            return True
        with no_torch_function():  # the debugger asks from a cell, which may be being recorded
            return self._copy is not None and not self._copy.allclose(
                self._tensor.detach(), rtol=0, atol=0, equal_nan=True
            )

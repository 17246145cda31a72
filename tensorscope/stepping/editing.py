"""The user's changes to the output at a pause, by assignment or in place."""

from typing import Any

import torch

from tensorscope.errors import UsageError
from tensorscope.hooks.edits import WriteDetector
from tensorscope.record.notation import counted, shape_text
from tensorscope.torch_compat.internals import saved_tensor_hooks
from tensorscope.torch_compat.nesting import main_tensors, with_main_tensor


class PendingOutput:
    """The output that the pass will go on with."""

    def __init__(self, output: Any, in_place: bool = False) -> None:
        """`in_place` is for an op whose replacement will be copied into what it wrote to."""
        self._in_place = in_place
        self.output = output
        self._tensors = main_tensors(output)
        is_checkpointed = saved_tensor_hooks() is not None
        self._detectors = [WriteDetector(tensor, is_checkpointed) for tensor in self._tensors]

    def assign(self, new: Any) -> None:
        """A lone tensor replaces the first; a tuple or dict has to hold as many as the output."""
        tensors, count = main_tensors(new), len(self._tensors)
        if not count:
            raise UsageError("There is no tensor here to replace. Step on to an op or a return.")
        if not isinstance(new, torch.Tensor) and len(tensors) != count:
            raise UsageError(
                f"The output holds {counted(count, 'tensor')}, and this {type(new).__name__} "
                f"holds {len(tensors)}. Assign a structure like the output, or one tensor for its "
                "first, as in dbg.output = dbg.output[0] * 0."
            )
        if self._in_place and (shape := self._tensors[0].shape) != tensors[0].shape:
            raise UsageError(
                f"This op wrote in place to a tensor of shape {shape_text(shape)}, so it cannot "
                f"give one of {shape_text(tensors[0].shape)}. Replace another step's output."
            )
        for position, tensor in enumerate(tensors):
            self.output = with_main_tensor(self.output, position, tensor)

    def changes(self) -> list[tuple[int, torch.Tensor]]:
        """The position and the new tensor of each."""
        triples = zip(main_tensors(self.output), self._tensors, self._detectors, strict=False)
        return [
            (position, new)
            for position, (new, old, watch) in enumerate(triples)
            if new is not old or watch.written()
        ]

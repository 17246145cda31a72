"""Names the modules of a loop, whether or not it was told the model."""

import re
import traceback
import weakref
from collections.abc import Container, Iterable
from types import FrameType

from torch import nn

from tensorscope.torch_compat.internals import is_compiled, own_members
from tensorscope.tracing.module_names import Names

_CALLS_PER_NAMING = 256  # `Names` holds every module that it meets, such as a fresh nn.ReLU()
_MAX_OTHERS = 8


class ModuleRegistry:
    """Names the modules that a loop calls, and tells whether the root was among them.

    It holds no module but the root for longer than an iteration.
    """

    def __init__(self, root: nn.Module | None) -> None:
        self._root = root
        self._inside_root = set(map(id, root.modules())) if root is not None else set()
        self._outside_root: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._names: Names | None = None
        self.calls = 0
        self.others: tuple[str, ...] = ()  # the variables of the first few modules outside the root
        self.root_ran = self.compiled_ran = False
        self.root_trained = False  # its parameters had gradients, even if no call of it was seen

    @property
    def names(self) -> Names:
        if self._names is None:
            self._names = self.extended(Names(self._root))
        return self._names

    def register(self, module: nn.Module, frame: FrameType) -> None:
        """Name an outermost module by its variable, while the frames that have it are alive."""
        self.calls += 1
        if self.calls % _CALLS_PER_NAMING == 0:
            self.release_names()
        self.compiled_ran |= is_compiled(module)
        if id(module) in self._inside_root:
            self.root_ran = True
            return
        known = self._outside_root.get(id(module))
        if (known is None or known[0]() is not module) and any(True for _ in module.parameters()):
            frames = [outer for outer, _ in traceback.walk_stack(frame)][::-1]
            path = self.names.of(module, lambda: frames).path
            self._outside_root = {
                key: x for key, x in self._outside_root.items() if x[0]() is not None
            }
            self._outside_root[id(module)] = weakref.ref(module), path
            self.others = tuple(dict.fromkeys([*self.others, path.partition(".")[0]]))[:_MAX_OTHERS]
        # A wrapper, such as `torch.compile` makes, runs the root outside the traced calls.
        if known is None and self._root is not None:
            self.root_ran |= any(inner is self._root for inner in module.modules())

    def note_gradients(self, parameter_ids: Container[int]) -> None:
        """These parameters have gradients, as after a call inside `torch.compile`."""
        if self._root is not None and not (self.root_ran or self.root_trained):
            self.root_trained = any(id(x) in parameter_ids for x in self._root.parameters())

    def extended(self, names: Names) -> Names:
        """Give `names`, which knows only the root, the other modules that have been registered."""
        for held, path in self._outside_root.values():
            if (module := held()) is not None and not names.knows(module):
                names.add(module, path)
        return names

    def parameter_names(self) -> dict[int, str]:
        return {id(x): name for name, x in self.names.parameters()}

    def names_of(self, ids: Iterable[int]) -> list[str]:
        """Of those among these parameters that have one."""
        names = self.parameter_names()
        return [names[key] for key in ids if key in names]

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        """The root's, and those of the other modules that the loop has called."""
        roots = [(self._root, ""), *((held(), path) for held, path in self._outside_root.values())]
        return [
            x for root, path in roots if root is not None for x in root.named_modules(None, path)
        ]

    def release_names(self) -> None:
        self._names = None


def has_trainable(module: nn.Module) -> bool:
    """Whether any of its parameters requires a gradient. Torch's generators take far longer."""
    pending, seen = [module], {id(module)}
    while pending:
        parameters, children, _ = own_members(pending.pop())
        for parameter in parameters.values():
            if parameter is not None and parameter.requires_grad:
                return True
        new = [x for x in children.values() if x is not None and id(x) not in seen]
        pending += new
        seen.update(map(id, new))
    return False


def layer_of(parameter: str) -> str:
    """`h.3` for `h.3.attn.c_proj.weight`, and `head` for `head.weight`."""
    block = re.match(r"(?:[^.]+\.)*?\d+(?=\.)", parameter)
    return block[0] if block else parameter.rpartition(".")[0] or parameter

"""Finds where a model keeps a weight, and why that has kept it from the optimizer."""

import dis
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from tensorscope.record.notation import counted
from tensorscope.record.steps import Site
from tensorscope.torch_compat.internals import MODULE_MEMBERS
from tensorscope.tracing.module_names import Names, joined
from tensorscope.tracing.nodes import leaves_of
from tensorscope.tracing.sites import is_own, is_users
from tensorscope.tracing.source import place
from tensorscope.training.detectors.wording import step_name
from tensorscope.training.events import Update

_LONGEST = 1024  # of the containers that are searched
_DEEPEST = 3


@dataclass(frozen=True)
class Home:
    """Where a weight is kept.

    Attributes:
        label: What to call it: its module, or the weight itself if that says more.
        path: For a finding's `module`. Empty if the weight is in no model.
        cause: Why `parameters()` leaves it out; empty if it does not.
        site: The line that put it there.
    """

    label: str
    path: str = ""
    in_eval: bool = False
    cause: str = ""
    hint: str = ""
    site: Site | None = None


def homes_of(
    leaves: Sequence[torch.Tensor], modules: Sequence[tuple[str, nn.Module]]
) -> dict[int, Home]:
    """By id, for those of the leaves that these modules have."""
    wanted, homes = set(map(id, leaves)), dict[int, Home]()
    for path, module in modules:
        own = dict(module.named_parameters(recurse=False))
        is_whole = bool(path) and wanted.issuperset(map(id, own.values()))
        for name, parameter in own.items():
            label = path if is_whole else joined(path, name)
            homes.setdefault(id(parameter), Home(label, label, not _trains(module)))
    for path, module in modules:
        for name, member in vars(module).items():
            for leaf, home in () if name in MODULE_MEMBERS else _strays(module, path, name, member):
                homes.setdefault(id(leaf), home)
    return {key: home for key, home in homes.items() if key in wanted}


def left_out_of(update: Update, site: Site, names: Names) -> tuple[str, str]:
    """The cause and the hint for registered parameters that the update lacks."""
    if update.optimizer is None:
        return (
            f"The update by hand ({place(update.site)}) writes only to others.",
            "Update them too or, if they are meant to be frozen, call `requires_grad_(False)`.",
        )
    named = {id(x) for _, x in names.parameters()}
    orphans = [x for x in update.parameters if id(x) not in named and id(x) not in update.norms]
    if orphans:
        return (
            f"The optimizer ({place(site)}) has {counted(len(orphans), 'other parameter')} with no "
            "gradient and in no model that runs. The model's were replaced after it was made, or "
            "it was made for another model.",
            "Make the optimizer last, once the model is built, loaded and moved.",
        )
    return (
        f"{step_name(update.optimizer)} ({place(update.site)}) does not have them.",
        "Give them to the optimizer or, if they are meant to be frozen, call "
        "`requires_grad_(False)`, which also saves computing their gradients.",
    )


def _strays(
    owner: nn.Module, path: str, name: str, member: object
) -> Iterator[tuple[torch.Tensor, Home]]:
    label = joined(path, name)
    if isinstance(member, torch.Tensor):
        yield from _behind_tensor(owner, name, label, member)
        return
    for key, item in _items(member, _DEEPEST):
        is_module, is_dict = isinstance(item, nn.Module), isinstance(member, dict)
        container = f"nn.{'Module' if is_module else 'Parameter'}{'Dict' if is_dict else 'List'}"
        site = _assignment(owner, name)
        cause = (
            f"`{label}` is a plain {type(member).__name__}{_at(site)}, "
            "so `parameters()` leaves out what is in it."
        )
        in_eval = isinstance(item, nn.Module) and not _trains(item)
        home = Home(label + key, label + key, in_eval, cause, f"Use `{container}`.", site)
        weights = item.parameters() if isinstance(item, nn.Module) else [item]
        yield from ((x, home) for x in weights if isinstance(x, nn.Parameter))


def _behind_tensor(
    owner: nn.Module, name: str, label: str, tensor: torch.Tensor
) -> Iterator[tuple[torch.Tensor, Home]]:
    if not tensor.requires_grad:
        return
    site = _assignment(owner, name)
    if tensor.grad_fn is None:
        leaves = [tensor]
        cause = f"`{label}` is a plain tensor{_at(site)}, so `parameters()` leaves it out."
        hint = "Wrap it in `nn.Parameter`."
    else:
        leaves = leaves_of(tensor)
        is_cast = tensor.grad_fn.name().startswith("ToCopy")
        cause = (
            f"`{label}`{_at(site)} is the result of {'a cast or a move' if is_cast else 'an op'}, "
            "which is a plain tensor, so `parameters()` leaves it out."
        )
        hint = "Make the tensor first, and wrap it in `nn.Parameter` last."
    if len(leaves) == 1:  # with more, it is an activation that the module has kept
        yield leaves[0], Home(label, label, not _trains(owner), cause, hint, site)


def _items(container: object, depth: int) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    if depth and isinstance(container, list | tuple | dict) and len(container) <= _LONGEST:
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(item, nn.Module | nn.Parameter):
                yield f"[{key!r}]", item
            else:
                yield from ((f"[{key!r}]{rest}", x) for rest, x in _items(item, depth - 1))


def _assignment(module: nn.Module, attribute: str) -> Site | None:
    """The line of its `__init__` that sets this attribute."""
    for kind in type(module).__mro__:
        code = getattr(vars(kind).get("__init__"), "__code__", None)
        for x in dis.get_instructions(code) if code and is_users(code.co_filename) else ():
            if x.opname == "STORE_ATTR" and x.argval == attribute and x.positions and code:
                file = code.co_filename
                return Site(file, x.positions.lineno or 0, in_library=not is_own(file))
    return None


def _at(site: Site | None) -> str:
    return f" ({place(site)})" if site else ""


def _trains(module: nn.Module) -> bool:
    return bool(getattr(module, "training", False))  # a frozen script module has no mode

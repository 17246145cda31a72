"""Turns a program from `torch.export` into a module that can be called and hooked as usual."""

import contextlib
import functools
import importlib
import io
import logging
import re
import warnings
import zipfile
from typing import IO, Any

import torch
from torch import nn
from torch.export import ExportedProgram

from tensorscope.errors import LoadError
from tensorscope.loading.placement import check_not_freed, is_placed
from tensorscope.loading.pt2_safety.containers import TRANSFORMERS_OUTPUT
from tensorscope.record.notation import dtype_text, listed
from tensorscope.torch_compat.nesting import Arguments


def read_program(file: IO[bytes]) -> ExportedProgram:
    """`torch.export.load`, but raising the real error, which torch only logs."""
    _import_output_classes(file)
    causes: list[BaseException] = []

    def divert(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return not record.exc_info

    # The second reports each pickle that it opens, with a message that fails to format.
    loggers = [logging.getLogger(x) for x in ("torch.export", "torch._export.serde.serialize")]
    for logger in loggers:
        logger.addFilter(divert)
    try:
        file.seek(0)
        with warnings.catch_warnings(action="ignore"):
            return torch.export.load(file)
    except RuntimeError as error:
        raise (causes[-1] if causes else error) from None
    finally:
        for logger in loggers:
            logger.removeFilter(divert)


def copied_program(program: ExportedProgram) -> ExportedProgram:
    """A copy with weights of its own. A program refuses `deepcopy`."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(program, buffer)
    return read_program(buffer)


def as_module(
    program: ExportedProgram, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> nn.Module:
    """The program as a module with its original submodule paths.

    Args:
        program: What `torch.export.export` or `read_program` returned.
        device: Moves the program itself.
        dtype: Is only checked against the program's casts. The caller casts the module.
    """
    from torch.export.passes import move_to_device_pass

    check_not_freed([*program.parameters(), *program.buffers()])  # unflattening clones them
    if dtype is not None:
        _check_can_cast(program, dtype)
    module: nn.Module
    with warnings.catch_warnings(action="ignore"):
        if device is not None:
            program = move_to_device_pass(program, device)
        try:
            module = torch.export.unflatten(program)  # gives the ops their module paths back
        except Exception:  # not every program can be unflattened, and each still runs flat
            module = program.module()
    _restore_labels(module, program)
    signature = program.module_call_graph[0].signature
    if signature is not None and signature.forward_arg_names:
        positional = signature.in_spec.child(0).num_children
        bind = functools.partial(_bind, signature.forward_arg_names, positional)
        module.register_forward_pre_hook(bind, prepend=True, with_kwargs=True)
    return module


def _import_output_classes(file: IO[bytes]) -> None:
    """A transformers model returns a class that torch knows only once it has been imported."""
    with zipfile.ZipFile(file) as archive:
        graphs = b"".join(archive.read(x) for x in archive.namelist() if x.endswith("/model.json"))
    for name in set(re.findall(rf'"{TRANSFORMERS_OUTPUT}\\"'.encode(), graphs)):
        with contextlib.suppress(ImportError):  # torch then names the class that it lacks
            importlib.import_module(name.decode())


def _check_can_cast(program: ExportedProgram, dtype: torch.dtype) -> None:
    """Once exported, `x.float()` and `x.to(y.dtype)` look alike, so neither can be rewritten."""
    if is_placed(program.parameters(), None, dtype):
        return
    casts = (x for x in program.graph.nodes if "_assert_tensor_metadata" in str(x.target))
    for fixed in (node.kwargs.get("dtype") for node in casts):
        if fixed is not None and fixed.is_floating_point and fixed != dtype:
            raise LoadError(
                f"This program was exported with {dtype_text(fixed)} fixed in its casts, so it "
                f"cannot run as {dtype_text(dtype)}. Cast the model, and export it again."
            )


def _restore_labels(module: nn.Module, program: ExportedProgram) -> None:
    """Each submodule's class, under the name that TorchScript uses, and the exported mode."""
    nodes = program.graph.nodes
    classes = dict(x for node in nodes for x in node.meta.get("nn_module_stack", {}).values())
    training = any(_is_training(node) for node in nodes)
    for path, child in module.named_modules():
        child.training = training  # `eval()` raises
        if path in classes:
            vars(child)["original_name"] = classes[path].rpartition(".")[2]


def _is_training(node: torch.fx.Node) -> bool:
    if node.op != "call_function" or not re.search("dropout|batch_norm", str(node.target)):
        return False
    named = node.normalized_arguments(nn.Module(), normalize_to_only_use_kwargs=True)
    return named is not None and bool(named.kwargs.get("train") or named.kwargs.get("training"))


def _bind(
    names: list[str], positional: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """A program takes each argument only as it was passed at export: by position or by name."""
    given = [*names[: len(args)], *kwargs]
    if len(args) > len(names) or sorted(given) != sorted(names):
        got = listed([f"{len(args)} by position", *kwargs])
        raise TypeError(f"The exported program takes exactly ({', '.join(names)}), but got {got}")
    values = dict(zip(names, args, strict=False)) | kwargs
    return tuple(values[x] for x in names[:positional]), {x: values[x] for x in names[positional:]}

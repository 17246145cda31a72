"""Names in a program, which torch pastes into generated source or follows with `getattr`."""

import functools
import re
import sys
import unicodedata

import torch

# What torch.export's modules hold besides a GraphModule's own attributes.
_EXPORT_ATTRIBUTES = {
    "graph_module",
    "graph_signature",
    "module_call_graph",
    "input_placeholders",
    "range_constraints",
    "_in_spec",
    "_out_spec",
    "_guards_fn",
}


def is_quotable(text: str) -> bool:
    """Whether it stays a string when it is put between quotes without escaping."""
    return text.isprintable() and not set(text) & set("'\"\\")


def is_attribute_path(path: str) -> bool:
    """Whether a dotted name can only lead to the program's own tensors and submodules.

    A part such as `__class__` or `to_folder` would lead to Python's objects or torch's methods.
    """
    parts = unicodedata.normalize("NFKC", path).split(".")  # as Python reads identifiers
    # Torch puts a path between double quotes, and names a global module `G['name']`.
    return is_quotable(path.replace("'", "")) and not any(
        re.fullmatch("__.*__", part) or part in _taken_names()
        for part in (part.partition("@")[0] for part in parts)  # `@1` marks a second call
    )


def is_module_stack(stack: str) -> bool:
    """Entries of `key,path,class`. Unflattening makes a call to each path."""
    entries = [_split_outside_brackets(entry) for entry in stack.split(";") if stack]
    return all(len(entry) == 3 and is_attribute_path(entry[1]) for entry in entries)


def is_source_stack(stack: str) -> bool:
    """Entries of `name,function`. Torch looks each function up, but never calls it."""
    return all(_is_plain_lookup(entry.partition(",")[2]) for entry in stack.split(";"))


def _is_plain_lookup(target: str) -> bool:
    """A longer chain of attributes could leave torch, and import lazily loaded modules."""
    if not re.match(r"(torch|_operator|math).*\.|#", target, re.DOTALL):
        return True  # it stays text
    module = target.rpartition(".")[0]
    return module in sys.modules or bool(re.fullmatch(r"torch\.ops(\.[a-z]\w*){1,2}", module))


def _split_outside_brackets(entry: str) -> list[str]:
    parts, depth = [""], 0
    for character in entry:
        depth += (character in "[(") - (character in ")]")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return parts


@functools.cache
def _taken_names() -> set[str]:
    empty = torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())
    return {*dir(empty), *_EXPORT_ATTRIBUTES}

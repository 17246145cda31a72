"""What may stand in each field of a program's JSON, after torch's `_export/serde/schema.py`.

Custom objects, effect tokens and operators passed as arguments are left out.
"""

from typing import Any

from tensorscope.loading.pt2_safety import containers, expressions, names
from tensorscope.loading.pt2_safety.operators import check_call
from tensorscope.loading.pt2_safety.rules import (
    NotAllowedError,
    Rule,
    dict_of,
    fields,
    list_of,
    matching,
    of_type,
    one_of,
    optional,
    text_that,
)


def _check_float(found: Any) -> None:
    if found not in ("Infinity", "-Infinity", "NaN"):
        of_type(float, int)(found)


def _check_node(node: Any) -> None:
    _NODE(node)
    check_call(node["target"], node["inputs"])


def _check_subgraph(graph: Any) -> None:
    _GRAPH(graph)


def _check_not_pickled(use_pickle: Any) -> None:
    if use_pickle is not False:
        raise NotAllowedError("a pickled weight or constant, marked", "use_pickle")


_INT, _BOOL, _FLOAT = of_type(int, bool), of_type(bool), _check_float
_TEXT = of_type(str)  # only where torch keeps it as data, or writes it with `repr`
_QUOTABLE = text_that("the text", names.is_quotable)
_NAME = text_that("the name", str.isidentifier)
_NAME_IF_ANY = optional(text_that("the name", lambda text: not text or text.isidentifier()))
_PATH = text_that("the name", names.is_attribute_path)

_EXPRESSION = fields(
    expr_str=text_that("the size expression", expressions.is_symbolic_size),
    hint=optional(one_of(as_int=_INT, as_bool=_BOOL, as_float=_FLOAT)),
)
_SIZE = one_of(as_expr=_EXPRESSION, as_int=_INT)
_DEVICE = fields(type=matching("the device", "[a-z]+"), index=optional(_INT))
_TENSOR_TYPE = fields(
    dtype=_INT,
    sizes=list_of(_SIZE),
    requires_grad=_BOOL,
    device=_DEVICE,
    strides=list_of(_SIZE),
    storage_offset=_SIZE,
    layout=_INT,
)

_TENSOR = fields(name=_NAME)
_OPTIONAL_TENSOR = one_of(as_tensor=_TENSOR, as_none=_BOOL)
_SYM_INT = one_of(as_name=_NAME, as_int=_INT)
_SYM_BOOL = one_of(as_name=_NAME, as_bool=_BOOL)
_SYM_FLOAT = one_of(as_name=_NAME, as_float=_FLOAT)
_CONSTANTS: dict[str, Rule] = {
    "as_none": _BOOL,
    "as_int": _INT,
    "as_float": _FLOAT,
    "as_bool": _BOOL,
}
_VALUES: dict[str, Rule] = _CONSTANTS | {
    "as_tensor": _TENSOR,
    "as_tensors": list_of(_TENSOR),
    "as_nested_tensors": list_of(list_of(_TENSOR)),
    "as_optional_tensor": _OPTIONAL_TENSOR,
    "as_optional_tensors": list_of(_OPTIONAL_TENSOR),
    "as_ints": list_of(_INT),
    "as_int_lists": list_of(list_of(_INT)),
    "as_floats": list_of(_FLOAT),
    "as_float_lists": list_of(list_of(_FLOAT)),
    "as_bools": list_of(_BOOL),
    "as_complex": fields(real=_FLOAT, imag=_FLOAT),
    "as_sym_int": _SYM_INT,
    "as_sym_ints": list_of(_SYM_INT),
    "as_sym_bool": _SYM_BOOL,
    "as_sym_bools": list_of(_SYM_BOOL),
    "as_sym_float": _SYM_FLOAT,
    "as_sym_floats": list_of(_SYM_FLOAT),
    "as_scalar_type": _INT,
    "as_memory_format": _INT,
    "as_layout": _INT,
    "as_device": _DEVICE,
}
_VALUE = one_of(**_VALUES, as_string=_QUOTABLE)  # a guard quotes a string input unescaped
_ARGUMENT = one_of(
    **_VALUES,
    as_string=_TEXT,
    # With a number at its end, it cannot be the name of one of a module's methods.
    as_graph=fields(name=matching("the subgraph", r"[a-z]\w*[0-9]"), graph=_check_subgraph),
)

_NODE = fields(
    target=_TEXT,
    inputs=list_of(fields(name=_NAME_IF_ANY, arg=_ARGUMENT, kind=optional(_INT))),
    outputs=list_of(_VALUE),
    metadata=fields(
        stack_trace=_TEXT,
        torch_fn=_TEXT,
        custom=_TEXT,
        from_node=_TEXT,
        nn_module_stack=text_that("the module stack", names.is_module_stack),
        source_fn_stack=text_that("the source stack", names.is_source_stack),
    ),
    is_hop_single_tensor_return=optional(_BOOL),
    name=_NAME_IF_ANY,
)
_GRAPH = fields(
    inputs=list_of(_VALUE),
    outputs=list_of(_VALUE),
    nodes=list_of(_check_node),
    tensor_values=dict_of(_NAME, _TENSOR_TYPE),
    sym_int_values=dict_of(_NAME, _SIZE),
    sym_bool_values=dict_of(_NAME, one_of(as_expr=_EXPRESSION, as_bool=_BOOL)),
    sym_float_values=dict_of(_NAME, one_of(as_expr=_EXPRESSION, as_float=_FLOAT)),
    is_single_tensor_return=_BOOL,
)

_INPUT = one_of(
    user_input=fields(arg=_VALUE),
    parameter=fields(arg=_TENSOR, parameter_name=_PATH),
    buffer=fields(arg=_TENSOR, buffer_name=_PATH, persistent=_BOOL),
    tensor_constant=fields(arg=_TENSOR, tensor_constant_name=_PATH),
    constant_input=fields(name=_NAME_IF_ANY, value=one_of(**_CONSTANTS, as_string=_QUOTABLE)),
)
_OUTPUT = one_of(
    user_output=fields(arg=_VALUE),
    loss_output=fields(arg=_TENSOR),
    buffer_mutation=fields(arg=_TENSOR, buffer_name=_PATH),
    parameter_mutation=fields(arg=_TENSOR, parameter_name=_PATH),
    gradient_to_parameter=fields(arg=_TENSOR, parameter_name=_PATH),
    gradient_to_user_input=fields(arg=_TENSOR, user_input_name=_NAME),
    user_input_mutation=fields(arg=_TENSOR, user_input_name=_NAME),
)
_CALL_SIGNATURE = fields(
    inputs=list_of(_VALUE),
    outputs=list_of(_VALUE),
    in_spec=containers.check_input_spec,
    out_spec=containers.check_spec,
    forward_arg_names=optional(list_of(_NAME)),
)

check_program = fields(
    graph_module=fields(
        graph=_GRAPH,
        signature=fields(input_specs=list_of(_INPUT), output_specs=list_of(_OUTPUT)),
        module_call_graph=list_of(fields(fqn=_PATH, signature=optional(_CALL_SIGNATURE))),
        metadata=fields(custom=_TEXT),
        treespec_namedtuple_fields=dict_of(_TEXT, fields(field_names=list_of(_NAME))),
    ),
    opset_version=dict_of(_NAME, _INT),
    range_constraints=dict_of(_QUOTABLE, fields(min_val=optional(_INT), max_val=optional(_INT))),
    schema_version=fields(major=_INT, minor=_INT),
    verifiers=list_of(_NAME),
    torch_version=_TEXT,
    guards_code=list_of(text_that("the guard", expressions.is_guard)),
)

# Torch unpickles a constant whose file has any other name, whatever `use_pickle` says.
check_stored_tensors = fields(
    config=dict_of(
        _PATH,
        fields(
            use_pickle=_check_not_pickled,
            path_name=matching("the pickled object", r"(weight|tensor)_[0-9]+"),
            is_param=_BOOL,
            tensor_meta=optional(_TENSOR_TYPE),
        ),
    )
)

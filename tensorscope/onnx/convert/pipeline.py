"""A conversion from start to end: read the file, run the passes in order, write the folder."""

from collections.abc import Callable
from pathlib import Path

from tensorscope.codegen.output_folder import OutputFolder
from tensorscope.onnx.convert.conversion import WEIGHTS_FILE, Conversion
from tensorscope.onnx.convert.passes import (
    classes,
    devices,
    inliner,
    methods,
    module_placement,
    name_hints,
    node_splitting,
    preamble,
    scope_moves,
    unused_removal,
    variable_names,
    weight_loading,
)
from tensorscope.onnx.convert.patterns.rewriter import lower_with_patterns
from tensorscope.onnx.convert.source import files_of
from tensorscope.onnx.model_file import check_external_data, read_model
from tensorscope.onnx.reader.sources import OnnxSource, name_of

PASSES: tuple[Callable[[Conversion], None], ...] = (
    # On the flat program.
    devices.take_device_from_anchor,
    unused_removal.remove_unused,
    preamble.collect_preamble,
    node_splitting.split_by_node,
    # On the nodes.
    name_hints.infer_name_hints,
    scope_moves.sink_quantizers,
    scope_moves.hoist_shared,
    scope_moves.sink_sizes,
    scope_moves.simplify_leaf_modules,
    scope_moves.defer_constants,
    devices.take_device_from_inputs,
    node_splitting.append_return,
    module_placement.build_module_tree,
    # On the modules.
    methods.split_into_methods,
    classes.group_into_classes,
    # On the classes.
    weight_loading.add_weight_loading,
    inliner.inline_single_uses,
    variable_names.name_variables,
)


def convert_file(source: OnnxSource, folder: Path) -> Path:
    """Returns the path of model.py."""
    target = OutputFolder(folder, "model.py", WEIGHTS_FILE, "The conversion")
    target.check_free()
    model = read_model(source)
    check_external_data(model)
    program, anchor = lower_with_patterns(model)
    conversion = Conversion(program, anchor, dict(program.values))
    for run_pass in PASSES:
        run_pass(conversion)
    return target.write(files_of(conversion, name_of(source)))

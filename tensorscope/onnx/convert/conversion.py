"""The state of one conversion, which each pass changes in place."""

from dataclasses import dataclass, field

from tensorscope.codegen.function_source import Preamble
from tensorscope.onnx.convert.module_tree import ConvertedModule, ModuleClass
from tensorscope.onnx.convert.node_code import NodeCode
from tensorscope.onnx.lowering.program import Program, SourceNode
from tensorscope.onnx.lowering.symbols import Symbol

WEIGHTS_FILE = "weights.safetensors"
RETURN = SourceNode("", (), "", "", 0, (), {})
"""The origin of the statement whose expression a method returns."""


@dataclass
class Conversion:
    """A model on its way from one flat program to a file of classes.

    Attributes:
        program: The flat statements. Once they are split into `nodes`, only its inputs count.
        anchor: The symbol whose `.device` stands for the model's device.
        values: Every symbol by its number, those that passes add too.
        preamble: The imports and copied functions above the classes.
        reserved: The global names, which no class or variable may hide.
        nodes: Each ONNX node's lines, with the module call that they belong to.
        hints: What to call a symbol, in every method that it passes through.
        root: The tree of modules, with their tensors and methods.
        classes: Each after those that it uses. The last is `Model`.
    """

    program: Program
    anchor: Symbol
    values: dict[int, Symbol]
    preamble: Preamble = field(default_factory=Preamble)
    reserved: set[str] = field(default_factory=set)
    nodes: list[NodeCode] = field(default_factory=list)
    hints: dict[Symbol, str] = field(default_factory=dict)
    root: ConvertedModule = field(default_factory=ConvertedModule)
    classes: list[ModuleClass] = field(default_factory=list)

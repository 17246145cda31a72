"""The two kinds of Python in a program that torch evaluates: symbolic sizes, and guards."""

import ast
import re
from collections.abc import Callable

from tensorscope.loading.pt2_safety.names import is_quotable

_SYMPY_CLASSES = re.compile(
    r"Integer|Rational|Add|Mul|Pow|Max|Min|Abs|floor|ceiling|And|Or|Not|Piecewise|ExprCondPair"
    r"|Equality|Unequality|(Strict)?(Less|Greater)Than"
    r"|(Floor|Clean|Ceil|FloatTrue|IntTrue)Div|(Python)?Mod|ModularIndexing|Where|[LR]Shift"
    r"|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|PowByNatural|FloatPow|Identity"
    r"|IsNonOverlappingAndDenseIndicator|OpaqueUnaryFn_[a-z2]+|BitwiseFn_bitwise_(and|or|xor)"
)
_SYMPY_CONSTANTS = {"true", "false", "oo", "int_oo", "nan"}
# Sympy evaluates a string that is given to any other class.
_SYMPY_STRINGS = {"Symbol": r"[a-z]+[0-9]+", "Float": r"-?[0-9.]+(e[+-]?[0-9]+)?"}

_GUARD_FUNCTIONS = re.compile(
    r"abs|min|max|round|int|float|IsNonOverlappingAndDenseIndicator"
    r"|cast_symbool_to_symint_guardless|math\.(floor|ceil|trunc|sqrt|log2?|exp|isnan)"
    r"|torch\.(sym_(float|int|max|min|not|ite)|_?sym_sqrt)"
)
_GUARD_CONSTANTS = {"inf", "math.inf", "math.nan"}
_GUARD_METHODS = {"size", "stride", "storage_offset", "item"}


def is_symbolic_size(text: str) -> bool:
    """Whether it only builds a sympy expression. Torch hands it to `sympify`, which is `eval`."""
    return _parses_as(text, _is_sympy)


def is_guard(text: str) -> bool:
    """Whether it is only arithmetic on the inputs' sizes. Torch pastes it into a function."""
    return _parses_as(text, _is_arithmetic)


def _parses_as(text: str, is_allowed: Callable[[ast.expr], bool]) -> bool:
    # Without comments, escapes and line breaks, it reads the same wherever it is pasted.
    if not text.isprintable() or set(text) & set('#\\"'):
        return False
    try:
        return is_allowed(ast.parse(text, mode="eval").body)
    except SyntaxError:
        return False


def _is_number(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _is_sympy(node: ast.expr) -> bool:
    match node:
        case ast.Name(name):
            return name in _SYMPY_CONSTANTS
        case ast.UnaryOp(ast.USub(), operand):
            return _is_sympy(operand)
        case ast.Call(ast.Name(name), [ast.Constant(str(text))], options) if name in _SYMPY_STRINGS:
            return bool(re.fullmatch(_SYMPY_STRINGS[name], text)) and all(
                _is_number(x.value) for x in options
            )
        case ast.Call(ast.Name(name), arguments, []):
            return bool(_SYMPY_CLASSES.fullmatch(name)) and all(map(_is_sympy, arguments))
    return _is_number(node)


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.BinOp() | ast.BoolOp() | ast.UnaryOp() | ast.Compare() | ast.IfExp():
            operands = (x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr))
            return all(map(_is_arithmetic, operands))
        case ast.Call(function, arguments, []) if _GUARD_FUNCTIONS.fullmatch(ast.unparse(function)):
            return all(map(_is_arithmetic, arguments))
    return _is_number(node) or ast.unparse(node) in _GUARD_CONSTANTS or _reads_an_input(node)


def _reads_an_input(node: ast.expr) -> bool:
    """As `L['batch']['ids'].size()[0]` does."""
    match node:
        case ast.Subscript(owner, ast.Constant(int() | str() as key)):
            return is_quotable(str(key)) and _reads_an_input(owner)
        case ast.Call(ast.Attribute(owner, method), [], []):
            return method in _GUARD_METHODS and _reads_an_input(owner)
        case ast.Attribute(owner, name):
            return not name.startswith("_") and _reads_an_input(owner)
    return isinstance(node, ast.Name) and node.id == "L"

"""A function with its control flow and its calls turned into calls of operators, by malt (AutoGraph)."""

import ast
import itertools
import types
from collections.abc import Iterator
from typing import Any

from malt.converters import (
    break_statements,
    call_trees,
    conditional_expressions,
    continue_statements,
    control_flow,
    functions,
    logical_expressions,
    return_statements,
    variables,
)
from malt.core import converter, unsupported_features_checker
from malt.impl import api
from malt.pyct import anno, transpiler

from . import desugar

OPERATORS = "ag__"
OPTIONS = converter.ConversionOptions(recursive=True, optional_features=converter.Feature.EQUALITY_OPERATORS)
PASSES = (
    *(functions, break_statements, continue_statements, return_statements, call_trees),
    *(control_flow, conditional_expressions, logical_expressions, variables),
)


class _Transpiler(api.PyToPy):
    def __init__(self, code: types.CodeType) -> None:
        super().__init__()
        # In a qualified name, "<locals>" follows each function.
        scopes = code.co_qualname.split(".")
        classes = [own for own, inner in itertools.pairwise(scopes) if "<locals>" not in (own, inner)]
        self.owner = classes[-1] if classes else ""

    def transform_ast(self, node: Any, context: Any) -> Any:
        node = desugar.Before(self.owner).visit(node)
        unsupported_features_checker.verify(node)
        node = self.initial_analysis(node, context)
        for one in PASSES:
            node = one.transform(node, context)
        return node


def _statements(node: ast.AST, line: int) -> Iterator[tuple[ast.AST, int]]:
    """Each statement in a fixed order, with the user's line that it came from."""
    origin = anno.getanno(node, anno.Basic.ORIGIN, default=None)
    line = origin.loc.lineno if origin else line
    yield node, line
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler):
            yield from _statements(child, line)


def _copy_lines(converted: ast.AST, parsed: ast.AST, first_line: int) -> None:
    """Gives each statement of `parsed` the user's line that malt has noted on its twin in `converted`."""
    for (_, line), (statement, _) in zip(_statements(converted, first_line), _statements(parsed, 0), strict=True):
        for part in ast.walk(statement):
            if "lineno" in part._attributes:
                vars(part).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)


def _compile(function: types.FunctionType) -> types.CodeType:
    """Compiled under the user's file name and lines, so that tracebacks point there."""
    code = function.__code__
    converted, _ = transpiler.GenericTranspiler.transform_function(
        _Transpiler(code), function, converter.ProgramContext(OPTIONS)
    )
    converted = converted if isinstance(converted, ast.stmt) else ast.Expr(converted)
    # malt's trees are right only as text.
    parsed = desugar.After().visit(ast.parse(ast.unparse(ast.fix_missing_locations(converted))).body[0])
    _copy_lines(converted, parsed, code.co_firstlineno)
    # The function around it makes free variables of these names.
    module: Any = ast.parse(f"def around({', '.join([OPERATORS, *code.co_freevars])}): pass")
    module.body[0].body = [parsed]
    # Under its own name it would hide a global of that name, as a method `softmax` that calls a function `softmax`.
    parsed.name = "rewritten__"
    return _inner(_inner(compile(module, code.co_filename, "exec"))).replace(co_name=code.co_name)


def _inner(code: types.CodeType) -> types.CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, types.CodeType))


_compiled: dict[tuple[types.CodeType, str], types.CodeType | Exception] = {}


def rewritten(function: types.FunctionType, operators: Any) -> types.FunctionType | Exception:
    """The function on the same globals and closure, or the reason why it cannot be rewritten."""
    code = function.__code__
    key = code, code.co_filename
    if key not in _compiled:
        try:
            # Without `__wrapped__`, which would lead to another function's source.
            _compiled[key] = _compile(types.FunctionType(code, function.__globals__, closure=function.__closure__))
        except Exception as reason:  # noqa: BLE001 (malt has no one type for them)
            _compiled[key] = reason
    compiled = _compiled[key]
    if isinstance(compiled, Exception):
        return compiled
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells[OPERATORS] = types.CellType(operators)
    closure = tuple(cells[name] for name in compiled.co_freevars)
    result = types.FunctionType(compiled, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def is_prepared_for_segments(frame: types.FrameType) -> bool:
    """Whether a frame is of rewritten code, or of the capture's own."""
    return OPERATORS in frame.f_code.co_freevars or frame.f_globals.get("__package__") == __package__

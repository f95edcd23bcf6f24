"""Numbers that only the run knows: sizes, counters and what `item` gives.

They are PyTorch's own `SymInt`, `SymFloat` and `SymBool`, so every function of PyTorch takes them. None has an example
value, so nothing can be decided by one. Each symbol is tied to a value of the graph.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils._sympy.numbers import int_oo

from .graph import Size, Value, graph
from .origin import Refusal

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (int, float, *SYMBOLIC)

# ONNX's operator for each of SymPy's and PyTorch's functions, by the name of its class.
_FOLDS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "PythonMod": "Mod", "Mod": "Mod"}
_FOLDS |= {"PowByNatural": "Pow", "FloatPow": "Pow", "Pow": "Pow"}
_COMPARISONS = {"Equality": "Equal", "StrictLessThan": "Less", "LessThan": "LessOrEqual"}
_COMPARISONS |= {"StrictGreaterThan": "Greater", "GreaterThan": "GreaterOrEqual"}
_ROUNDINGS = {"FloorToInt": "Floor", "floor": "Floor", "CeilToInt": "Ceil", "ceiling": "Ceil", "RoundToInt": "Round"}


class Undecided(Refusal):
    """Python or PyTorch has asked for the value of a symbolic number."""


class Symbols(ShapeEnv):
    """Unlike PyTorch's own, it learns nothing from assertions, which may stand in a branch that is not taken."""

    def __init__(self) -> None:
        super().__init__()
        # Each symbol's value, with an axis if it is a size of that; in the order in which they were made.
        self.sources: dict[sympy.Symbol, tuple[Value, int | None]] = {}
        # What the open loops have shown not to be negative.
        self.naturals: list[Size] = []
        # The condition of each branch so far.
        self.conditions: list[Any] = []
        # The example's size for each dynamic axis.
        self.examples: dict[sympy.Symbol, int] = {}
        # Expressions that are read off an axis of a value, rather than computed.
        self.measured: dict[sympy.Expr, tuple[Value, int]] = {}

    def guard_or_defer_runtime_assert(self, expression: Any, *_: Any, **__: Any) -> bool:
        return self._maybe_evaluate_static(expression) is not sympy.false

    def evaluate_sym_node(self, node: Any, size_oblivious: bool = False, fallback_value: bool | None = None) -> Any:
        expression = node.expr
        decided = expression if expression.is_number else self._maybe_evaluate_static(expression)
        if decided is not None:
            return decided
        if fallback_value is not None:
            return sympy.sympify(fallback_value)
        # PyTorch's layers compare sizes to refuse unequal ones, so that is left to the run.
        if isinstance(expression, sympy.Eq | sympy.Ne) and all(map(self._is_size, expression.args)):
            graph().require(_evaluate(sympy.Eq(*expression.args), torch.bool), "two sizes differ")
            return sympy.sympify(isinstance(expression, sympy.Eq))
        raise Undecided("it needs the value of a size or a number that only the run knows")

    def _is_size(self, expression: Any) -> bool:
        symbols = expression.free_symbols
        return bool(symbols) and all(self.sources[symbol][1] is not None for symbol in symbols)


CURRENT: ContextVar[Symbols] = ContextVar("symbols")


def _new_integer(value: Value, axis: int | None, least: int | None) -> Size:
    symbols = CURRENT.get()
    number = symbols.create_unbacked_symint()
    if least is not None:
        symbols.constrain_symbol_range(number.node.expr, least, int_oo)
    symbols.sources[number.node.expr] = value, axis
    return number


def settle(value: Value) -> Value:
    """Gives each size of a new value that is `None` a symbol, and makes an `int` of each that is one."""
    value.shape = tuple(
        _new_integer(value, axis, 0) if size is None else plain(size) for axis, size in enumerate(value.shape)
    )
    return value


def measure(value: Value) -> None:
    """From now on, the sizes of this value are read from it.

    Its expression for a number of windows is not the one that the runtime infers, which could then not tell that a
    loop or a reshape has a step for each window, and so could not stream it.
    """
    # Nodes are added to the start of a loop's body later, where its own values cannot be read yet.
    if not graph().is_outermost:
        return
    for axis, size in enumerate(value.shape):
        if isinstance(size, torch.SymInt) and not key(size).is_Symbol:
            CURRENT.get().measured.setdefault(key(size), (value, axis))


def plain(number: Any) -> Any:
    """A Python number, if a symbolic one has turned out to be constant."""
    if isinstance(number, SYMBOLIC) and not number.node.expr.free_symbols:
        return number.node.pytype(number.node.expr)
    return number


def content(value: Value, least: int | None = None) -> Any:
    """The number that a value without axes holds."""
    if value.dtype == torch.bool:
        return _new_integer(value, None, 0) != 0
    if value.dtype == torch.int64 and value.number is None:
        value.number = _new_integer(value, None, least)
    if not value.dtype.is_floating_point:
        return _new_integer(value, None, least) if value.number is None else value.number
    number = CURRENT.get().create_unbacked_symfloat()
    CURRENT.get().sources[number.node.expr] = value, None
    return number


def number_in(thing: Any) -> Any:
    """The number in a tensor of one element. Anything else stays as it is."""
    return thing.item() if isinstance(thing, torch.Tensor) else thing


def as_number(thing: Any) -> Any:
    """`number_in`, with 1 or 0 for a condition."""
    thing = number_in(thing)
    return torch.sym_ite(thing, 1, 0) if isinstance(thing, torch.SymBool) else thing


def mark() -> int:
    """A moment, for `is_older`."""
    return len(CURRENT.get().sources)


def is_older(number: Any, moment: int) -> bool:
    """Whether all of a number's symbols had been made by then."""
    if not isinstance(number, SYMBOLIC):
        return True
    return number.node.expr.free_symbols.isdisjoint(list(CURRENT.get().sources)[moment:])


def are_of_inputs(shape: Sequence[Size]) -> bool:
    """Whether these sizes follow from the inputs' sizes, and so are the same on every path."""
    return all(in_example(size) is not None for size in shape)


def key(number: Any) -> Any:
    """Equal for numbers that are the same expression, and safe to compare."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def from_key(expression: Any) -> Size:
    """The inverse of `key`, for integers."""
    return int(expression) if expression.is_Integer else torch.SymInt(SymNode(expression, CURRENT.get(), int, None))


def slack(condition: Any) -> Any:
    """For an inequality of integers, the expression that is positive exactly where it holds."""
    expression = key(condition)
    is_strict = isinstance(expression, sympy.Lt | sympy.Gt)
    if not (is_strict or isinstance(expression, sympy.Le | sympy.Ge)):
        return None
    gap = sympy.expand(expression.gts - expression.lts + int(not is_strict))
    return gap if gap.is_integer else None


def singles_out_zero(condition: Any, number: Size) -> bool:
    """Whether a condition on a natural number alone is the same for all its values but 0."""
    expression, symbol = key(condition), key(number)
    if expression.free_symbols != {symbol}:
        return False
    return CURRENT.get()._maybe_evaluate_static(expression.subs(symbol, symbol + 1)) is not None


def same(a: Size, b: Size) -> bool:
    return bool(key(a) == key(b))


def in_example(size: Size) -> int | None:
    """What a size is in the example, if that follows from the inputs' sizes."""
    value = sympy.sympify(key(size)).subs(CURRENT.get().examples)
    return int(value) if value.is_number else None


@contextmanager
def assuming_natural(number: Size) -> Iterator[None]:
    CURRENT.get().naturals.append(number)
    try:
        yield
    finally:
        CURRENT.get().naturals.pop()


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is certain."""
    gap = plain(b - a)
    if isinstance(gap, int):
        return gap >= 0
    return any(statically_known_true(gap - natural >= 0) for natural in (0, *CURRENT.get().naturals))


def least(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else torch.sym_min(a, b)


def greatest(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else torch.sym_max(a, b)


def decided(condition: Any) -> Any:
    """A Python `bool`, if a condition is the same in every run."""
    if not isinstance(condition, torch.SymBool):
        return condition
    answer = CURRENT.get()._maybe_evaluate_static(condition.node.expr)
    return condition if answer is None else bool(answer)


def require(condition: Any, message: str) -> None:
    """Makes the run fail here unless a condition holds."""
    if decided(condition) is not True:
        graph().require(scalar(condition, torch.bool), message)


def scalar(number: Any, dtype: torch.dtype = torch.int64) -> Value:
    """A Python or symbolic number as a value of the graph."""
    number = plain(number)
    value = _evaluate(number.node.expr, dtype) if isinstance(number, SYMBOLIC) else graph().literal(number, dtype)
    if dtype == torch.int64 and type(number) in (int, torch.SymInt):
        value.number = number
    return value


def vector(numbers: Sequence[Size]) -> Value:
    """An int64 vector, such as a shape."""
    g, numbers = graph(), list(map(plain, numbers))
    if not any(isinstance(number, SYMBOLIC) for number in numbers):
        return g.literal(numbers)
    parts = [g.node("Unsqueeze", [scalar(number), g.literal([0])], torch.int64, [1]) for number in numbers]
    return g.node("Concat", parts, torch.int64, [len(parts)], axis=0)


def _float_type(expression: Any) -> torch.dtype:
    """Python computes in float64, which decides roundings of sizes. Data has no more digits than its tensors."""
    types = [CURRENT.get().sources[symbol][0].dtype for symbol in expression.free_symbols if not symbol.is_integer]
    return functools.reduce(torch.promote_types, types, torch.float32) if types else torch.float64


def _evaluate(expression: Any, dtype: torch.dtype) -> Value:
    if isinstance(expression, sympy.logic.boolalg.Boolean) and not expression.is_Symbol:
        return graph().cast(_condition(expression), dtype)
    if expression.is_number:
        return graph().literal(int(expression) if expression.is_integer else float(expression), dtype)
    symbols = CURRENT.get()
    if source := symbols.sources.get(expression) or symbols.measured.get(expression):
        return graph().cast(_read(*source), dtype)
    if expression.is_integer:
        computed_in = torch.int64
    else:
        computed_in = dtype if dtype.is_floating_point else _float_type(expression)
    return graph().cast(_arithmetic(expression, computed_in), dtype)


def _read(value: Value, axis: int | None) -> Value:
    """The value itself, or the size of its axis."""
    if axis is None:
        return value
    shape = graph().node("Shape", [value], torch.int64, [len(value.shape)])
    return graph().node("Gather", [shape, graph().literal(axis)], torch.int64)


def _apply(op: str, dtype: torch.dtype) -> Callable[..., Value]:
    return lambda *operands: graph().node(op, operands, dtype)


def _condition(expression: Any) -> Value:
    name, parts = type(expression).__name__, expression.args
    if not parts:
        return graph().literal(bool(expression), torch.bool)
    if name in ("And", "Or"):
        return functools.reduce(_apply(name, torch.bool), map(_condition, parts))
    if name == "ITE":
        return _apply("Where", torch.bool)(*map(_condition, parts))
    if name == "Not":
        return _apply("Not", torch.bool)(_condition(parts[0]))
    if name == "Unequality":
        if parts[0].is_Symbol and parts[1] == 0:
            return _evaluate(parts[0], torch.bool)
        return _apply("Not", torch.bool)(_condition(sympy.Eq(*parts, evaluate=False)))
    if name not in _COMPARISONS:
        raise Refusal(f"the condition {name} is not supported on numbers that only the run knows")
    dtype = torch.int64 if all(part.is_integer for part in parts) else _float_type(expression)
    return _apply(_COMPARISONS[name], torch.bool)(*(_evaluate(part, dtype) for part in parts))


def _arithmetic(expression: Any, dtype: torch.dtype) -> Value:
    name, parts = type(expression).__name__, expression.args
    if name in _ROUNDINGS or name in ("TruncToInt", "TruncToFloat"):
        number = _evaluate(parts[0], _float_type(parts[0]))
        rounded = _apply(_ROUNDINGS[name], number.dtype)(number) if name in _ROUNDINGS else number
        return graph().cast(graph().cast(rounded, torch.int64), dtype)
    if name == "Piecewise":
        result = _evaluate(parts[-1][0], dtype)
        for value, condition in reversed(parts[:-1]):
            result = _apply("Where", dtype)(_condition(condition), _evaluate(value, dtype), result)
        return result
    operands = [_evaluate(part, dtype) for part in parts]
    if name in _FOLDS:
        return functools.reduce(_apply(_FOLDS[name], dtype), operands)
    if name in ("ToFloat", "Identity"):
        return operands[0]
    if name in ("FloorDiv", "CleanDiv"):
        # ONNX rounds an integer quotient towards zero.
        is_natural = all(CURRENT.get()._maybe_evaluate_static(part >= 0) is sympy.true for part in parts)
        exact = operands[0] if is_natural else _apply("Sub", dtype)(operands[0], _apply("Mod", dtype)(*operands))
        return _apply("Div", dtype)(exact, operands[1])
    if name in ("FloatTrueDiv", "IntTrueDiv"):
        return _apply("Div", dtype)(*operands)
    if name == "Abs" or name.startswith("OpaqueUnaryFn_"):
        return _apply(name.removeprefix("OpaqueUnaryFn_").capitalize(), dtype)(*operands)
    raise Refusal(f"{name} is not supported on numbers that only the run knows")

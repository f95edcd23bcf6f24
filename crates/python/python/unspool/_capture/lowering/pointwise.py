"""Functions of single elements, with PyTorch's promotion of types."""

import functools
import math
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND as Promotion
from torch._prims_common import elementwise_dtypes

from .. import sizes
from ..tensor import Tensor, as_type, copy_of, emit
from .rules import RULES, broadcast, lowers

OF_FLOATS = "Sigmoid Tanh Exp Log Sqrt Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Reciprocal"
COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def common_type(*operands: Any, to_float: bool = False) -> torch.dtype:
    kind = Promotion.INT_TO_FLOAT if to_float else Promotion.DEFAULT
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def apply(op: str, operands: Any, dtype: torch.dtype, result: torch.dtype | None = None, **attributes: Any) -> Tensor:
    """A node on operands that are first converted to `dtype`."""
    inputs = [as_type(operand, dtype) for operand in operands]
    return emit(op, inputs, result or dtype, broadcast(*(x.shape for x in inputs)), **attributes)


def of_floats(op: str, *operands: Any, **attributes: Any) -> Tensor:
    return apply(op, operands, common_type(*operands, to_float=True), **attributes)


def arithmetic(op: str, *operands: Any, **attributes: Any) -> Tensor:
    dtype = common_type(*operands)
    if dtype == torch.bool:
        return as_type(apply(op, operands, torch.int64, **attributes), dtype)
    return apply(op, operands, dtype, **attributes)


def compare(op: str, a: Any, b: Any) -> Tensor:
    dtype = common_type(a, b)
    return apply(op, [a, b], torch.int64 if dtype == torch.bool else dtype, torch.bool)


def logical(op: str, *operands: Any) -> Tensor:
    return apply(op, operands, torch.bool)


def bitwise(op: str, *operands: Any) -> Tensor:
    dtype = common_type(*operands)
    if dtype == torch.bool:
        return logical(op, *operands)
    # The graph has no such operators for integers, so each is spread into its bits, of which the last is the sign.
    worths = torch.tensor([2**place for place in range(63)])
    numbers = [as_type(operand, torch.int64)[..., None] for operand in operands]
    bits = logical(op, *(torch.cat([number // worths % 2 == 1, number < 0], -1) for number in numbers))
    # A negative number is summed as its complement, since ONNX Runtime rounds a sum of huge integers.
    is_negative = bits[..., -1]
    total = ((bits[..., :-1] ^ is_negative[..., None]) * worths).sum(-1)
    return as_type(where(is_negative, -1 - total, total), dtype)


def rounding(op: str, x: Tensor, decimals: int = 0) -> Tensor:
    if decimals:
        return rounding(op, x * 10.0**decimals) / 10.0**decimals
    return apply(op, [x], x.dtype) if x.dtype.is_floating_point else copy_of(x)


@lowers("add")
def add(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return arithmetic("Add", a, b if sizes.same(alpha, 1) else b * alpha)


@lowers("sub")
def subtract(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return arithmetic("Sub", a, b if sizes.same(alpha, 1) else b * alpha)


@lowers("div", "true_divide")
def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return of_floats("Div", a, b)
    if rounding_mode == "trunc":
        return arithmetic("Div", a, b).trunc()
    # The dividend is made a multiple first, since a quotient's own rounding may cross a whole number.
    return arithmetic("Div", subtract(a, arithmetic("Mod", a, b)), b).round()


@lowers("pow")
def power(base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent == 2:
        base = as_type(base, common_type(base, exponent))
        return base * base
    return arithmetic("Pow", base, exponent)


@lowers("log1p")
def log1p(x: Tensor) -> Tensor:
    return emit("Log1p", [x], x.dtype, x.shape) if x.is_floating_point() else log1p(x.float())


@lowers("expm1")
def expm1(x: Tensor) -> Tensor:
    return emit("Expm1", [x], x.dtype, x.shape) if x.is_floating_point() else expm1(x.float())


@lowers("atan2", "arctan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    half_turn = where(y < 0, -math.pi, math.pi)
    return where(x == 0, y.sign() * (math.pi / 2), (y / x).atan() + half_turn * (x < 0))


@lowers("clamp", "clip")
def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else arithmetic("Max", x, min)
    return x if max is None else arithmetic("Min", x, max)


@lowers("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    smooth = of_floats("Softplus", x) if beta == 1 else of_floats("Softplus", x * beta) / beta
    # From 20 on the two are the same float32.
    return smooth if threshold >= 20 else where(x * beta > threshold, x, smooth)


@lowers("where")
def where(condition: Tensor, yes: Any, no: Any) -> Tensor:
    dtype = common_type(yes, no)
    inputs = [as_type(condition, torch.bool), as_type(yes, dtype), as_type(no, dtype)]
    return emit("Where", inputs, dtype, broadcast(*(x.shape for x in inputs)))


RULES.update({op.lower(): functools.partial(of_floats, op) for op in OF_FLOATS.split()})
RULES.update({op.lower(): functools.partial(arithmetic, op) for op in ("Neg", "Abs", "Sign", "Relu", "Mul")})
RULES.update({op.lower(): functools.partial(rounding, op) for op in ("Floor", "Ceil", "Round")})
RULES.update({name: functools.partial(compare, op) for name, op in COMPARISONS.items()})
for _op in "And", "Or", "Xor", "Not":
    RULES[f"logical_{_op.lower()}"] = functools.partial(logical, _op)
    RULES[f"bitwise_{_op.lower()}"] = RULES[f"__{_op.lower()}__"] = functools.partial(bitwise, _op)
RULES.update(
    {
        "ne": lambda a, b: ~compare("Equal", a, b),
        "isnan": lambda x: apply("IsNaN", [x], common_type(x, to_float=True), torch.bool),
        "isinf": lambda x: x.abs() == torch.inf,
        "isfinite": lambda x: x.abs() < torch.inf,
        "rsqrt": lambda x: x.sqrt().reciprocal(),
        "trunc": lambda x: x.abs().floor() * x.sign(),
        "sgn": lambda x: x.sign(),
        "square": lambda x: x * x,
        "log2": lambda x: x.log() * 1.4426950408889634,
        "log10": lambda x: x.log() * 0.4342944819032518,
        "exp2": lambda x: 2.0**x,
        "erfc": lambda x: 1 - x.erf(),
        "gelu": lambda x, approximate="none": of_floats("Gelu", x, approximate=approximate),
        "leaky_relu": lambda x, slope=0.01: of_floats("LeakyRelu", x, alpha=float(slope)),
        "log_sigmoid": lambda x: -of_floats("Softplus", -x),
        "minimum": functools.partial(arithmetic, "Min"),
        "maximum": functools.partial(arithmetic, "Max"),
        "remainder": functools.partial(arithmetic, "Mod"),
        "fmod": functools.partial(arithmetic, "Mod", fmod=1),
        "clamp_min": functools.partial(arithmetic, "Max"),
        "clamp_max": functools.partial(arithmetic, "Min"),
        "rsub": lambda a, b, alpha=1: subtract(b, a, alpha),
        "floor_divide": lambda a, b: divide(a, b, "floor"),
        "masked_fill": lambda x, mask, value: where(mask, as_type(value, x.dtype), x),
    }
)
RULES["bitwise_left_shift"] = RULES["__lshift__"] = lambda x, places: x * 2**places
RULES["bitwise_right_shift"] = RULES["__rshift__"] = lambda x, places: x // 2**places
RULES["min.other"], RULES["max.other"] = RULES["minimum"], RULES["maximum"]

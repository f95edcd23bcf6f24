"""The table of rules, and what they share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .. import sizes
from ..graph import Size
from ..tensor import Tensor

Rule = TypeVar("Rule", bound=Callable[..., Any])

# By the operator's name, or by `name.overload` where that one differs.
RULES: dict[str, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def axis_of(x: Tensor, dim: int, extra: int = 0) -> int:
    """Counts a negative axis from the end, of `x` with `extra` more axes."""
    rank = max(x.ndim + extra, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"axis {dim} is out of range for {rank} axes")
    return int(dim % rank)


def with_size(shape: Sequence[Size], axis: int, *new: Size | None) -> list[Size | None]:
    """A shape with other sizes, or none, in place of one."""
    return [*shape[:axis], *new, *shape[axis + 1 :]]


def is_one(size: Size) -> bool:
    return sizes.same(size, 1)


def broadcast(*shapes: Sequence[Size]) -> list[Size | None]:
    """The shape that these broadcast to. Either of two different symbols may be 1, so those give `None`."""

    def common(back: int) -> Size | None:
        own = [shape[-back] for shape in shapes if len(shape) >= back and not is_one(shape[-back])] or [1]
        fixed = [size for size in own if isinstance(size, int)]
        return fixed[0] if fixed else own[0] if all(sizes.same(size, own[0]) for size in own) else None

    return [common(back) for back in range(max(map(len, shapes)), 0, -1)]

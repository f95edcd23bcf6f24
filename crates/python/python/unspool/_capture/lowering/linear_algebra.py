"""Small systems of equations, as in Kalman filters and the chunks of a delta rule. Each row is a few nodes."""

import torch

from .. import sizes
from ..origin import Refusal
from ..tensor import Tensor
from .rules import RULES, broadcast, lowers

MOST_ROWS = 64


def _rows(matrix: Tensor) -> int:
    count = matrix.shape[-1]
    if not isinstance(count, int) or count > MOST_ROWS:
        raise Refusal(f"only a matrix of a fixed size up to {MOST_ROWS} can be inverted or factorised")
    return count


def _eliminated(a: Tensor, b: Tensor, pivots: bool) -> Tensor:
    """The `x` of `a @ x = b`, by Gauss-Jordan elimination."""
    count = _rows(a)
    lanes = broadcast(a.shape[:-2], b.shape[:-2])
    both = torch.cat([x.expand(*lanes, -1, -1) for x in (a, b)], -1)
    rows = torch.arange(count)[:, None]
    for at in range(count):
        own = both[..., at : at + 1, :]
        if pivots and at < count - 1:
            is_best = rows == both[..., at:, at : at + 1].abs().argmax(-2, keepdim=True) + at
            best = both.where(is_best, 0).sum(-2, keepdim=True)
            both = own.where(is_best, both)
            own = best
        own = own / own[..., at : at + 1]
        both = own.where(rows == at, both - both[..., at : at + 1] * own)
    return both[..., count:]


@lowers("linalg_solve")
def solve(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    is_vectors = b.ndim == a.ndim - 1 and all(map(sizes.same, b.shape, a.shape))
    if b.ndim == 1 or is_vectors:
        return _eliminated(a, b[..., None], True)[..., 0]
    return _eliminated(a, b, True) if left else _eliminated(a.mT, b.mT, True).mT


@lowers("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    a = a.triu(int(unitriangular)) if upper else a.tril(-int(unitriangular))
    a = a + torch.eye(_rows(a), dtype=a.dtype) if unitriangular else a
    return _eliminated(a, b, False) if left else _eliminated(a.mT, b.mT, False).mT


@lowers("linalg_cholesky")
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    a = a.mT if upper else a
    rows, columns = torch.arange(_rows(a)), []
    for at in range(len(rows)):
        column = (a[..., at] / a[..., at, at, None].sqrt()).where(rows >= at, 0)
        a = a - column[..., None] * column[..., None, :]
        columns.append(column)
    return torch.stack(columns, -2 if upper else -1)


RULES["linalg_inv"] = RULES["inverse"] = lambda a: _eliminated(a, torch.eye(_rows(a), dtype=a.dtype), True)

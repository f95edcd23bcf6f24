"""Arrow list columns to arrays and back. Rows are views of the column's own buffer."""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _limits
from ._errors import Error


def _is_any(value: Any, *classes: str) -> bool:
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(value, tuple(getattr(arrow, name) for name in classes))


class Row:
    """One row of a column. It is read later, so that its faults are reported with its name and number."""

    __slots__ = ("column", "index")

    def __init__(self, column: "Column", index: int) -> None:
        self.column, self.index = column, index


class _Level:
    """One level of an array of nested lists."""

    def __init__(self, array: Any) -> None:
        import pyarrow as pa

        self.array = array.storage if isinstance(array, pa.ExtensionArray) else array
        self.length: int = len(array)
        self.has_nulls = bool(array.null_count)
        kind = self.array.type
        self.list_size: int | None = kind.list_size if pa.types.is_fixed_size_list(kind) else None
        self.is_list = self.list_size is not None or pa.types.is_list(kind) or pa.types.is_large_list(kind)

    def check(self, start: int, end: int) -> None:
        """Arrow trusts the offsets of an array that comes from a file or from raw buffers."""
        if not 0 <= start <= end <= self.length:
            raise Error(
                f"expected offsets that rise from 0 to at most {self.length}, found {start} to {end}", "damaged"
            )
        if self.has_nulls and self.array.slice(start, end - start).null_count:
            raise Error("it holds a null")

    @functools.cached_property
    def _offsets(self) -> NDArray[Any]:
        return self.array.offsets.to_numpy()

    def items_of(self, start: int, end: int) -> tuple[int, int]:
        """Where the items of some lists, which must have one length, start and end in the next level."""
        if self.list_size is not None:
            return (self.array.offset + start) * self.list_size, (self.array.offset + end) * self.list_size
        offsets = self._offsets[start : end + 1]
        if end - start > 1 and np.ptp(np.diff(offsets)):
            raise Error("it holds lists of different lengths")
        return int(offsets[0]), int(offsets[-1])

    @functools.cached_property
    def numbers(self) -> NDArray[Any]:
        """Those of the innermost level, with anything in place of a null."""
        import pyarrow as pa

        array = self.array.dictionary_decode() if pa.types.is_dictionary(self.array.type) else self.array
        if pa.types.is_null(array.type):
            # The type of the items of lists that are all empty.
            return np.zeros(0)
        if not any(test(array.type) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)):
            raise Error(f"expected Arrow lists of floats, integers or booleans, found {array.type}")
        # With a null, NumPy would get floats for integers.
        filled = array.fill_null(pa.scalar(0).cast(array.type)) if self.has_nulls else array
        return filled.to_numpy(zero_copy_only=False)


class Column:
    """One Arrow array of nested lists. Nothing is looked at until a row is read."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self._holds_tensors = _is_any(array, "FixedShapeTensorArray")

    @functools.cached_property
    def _levels(self) -> list[_Level]:
        levels = [_Level(self.array)]
        while levels[-1].is_list:
            if len(levels) > _limits.MAX_AXES:
                raise _limits.past_limit("a tensor", f"{_limits.MAX_AXES} axes", "lists that are nested deeper")
            # `values` is the whole buffer, also when the array is a slice.
            levels.append(_Level(levels[-1].array.values))
        return levels

    @functools.cached_property
    def _tensors(self) -> Any:
        """All the rows of a column of tensors, unless a null is among them."""
        return None if any(level.has_nulls for level in self._levels) else self.array.to_numpy_ndarray()

    def read(self, start: int, end: int) -> NDArray[Any]:
        """These rows, which must have one shape, as one array."""
        rows, shape = slice(start, end), [end - start]
        for level in self._levels:
            level.check(start, end)
            if not level.is_list or start == end:
                break
            count = end - start
            start, end = level.items_of(start, end)
            shape.append((end - start) // count)
        if self._holds_tensors:
            # Their lists are flat, and only their type has the shape and the order of the axes.
            return self.array[rows].to_numpy_ndarray() if self._tensors is None else self._tensors[rows]
        return self._levels[-1].numbers[start:end].reshape(shape)


def is_array(value: Any) -> bool:
    return isinstance(value, Row) or _is_any(value, "Array", "ChunkedArray", "Scalar")


def to_array(value: Any) -> NDArray[Any]:
    if isinstance(value, Row):
        return value.column.read(value.index, value.index + 1)[0, ...]
    if _is_any(value, "Scalar"):
        return to_array(Row(Column(sys.modules["pyarrow"].repeat(value, 1)), 0))
    if _is_any(value, "ChunkedArray"):
        return _joined([to_array(chunk) for chunk in value.chunks if len(chunk)])
    return Column(value).read(0, len(value))


def _joined(chunks: list[NDArray[Any]]) -> NDArray[Any]:
    if len(chunks) < 2:
        return chunks[0] if chunks else np.zeros(0, np.int64)
    # Chunks can share one buffer, so the whole may be far larger than its memory.
    _limits.check_tensor([sum(map(len, chunks)), *chunks[0].shape[1:]], chunks[0].dtype)
    return np.concatenate(chunks)


def rows(examples: Any) -> Iterator[Any]:
    """The rows of an Arrow column or table, or of a pandas column that holds one. Else the items of `examples`."""
    if hasattr(getattr(examples, "dtype", None), "pyarrow_dtype"):
        examples = sys.modules["pyarrow"].array(examples)
    if _is_any(examples, "Table", "RecordBatch"):
        columns = zip(*map(rows, examples.columns), strict=True)
        return (dict(zip(examples.column_names, row, strict=True)) for row in columns)
    if _is_any(examples, "ChunkedArray"):
        return (row for chunk in examples.chunks for row in rows(chunk))
    if _is_any(examples, "Array"):
        column = Column(examples)
        return (Row(column, index) for index in range(len(examples)))
    return iter(examples)


def to_column(arrays: Sequence[NDArray[Any]], dtype: np.dtype[Any], rank: int) -> Any:
    """A column of nested lists, with one array in each row."""
    import pyarrow as pa

    column = pa.array(np.concatenate([np.empty(0, dtype), *(array.ravel() for array in arrays)]))
    shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), rank)
    for axis in reversed(range(rank)):
        # Each array has a list of this axis's size for every place on the axes before it.
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        column = pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), column)
    return column

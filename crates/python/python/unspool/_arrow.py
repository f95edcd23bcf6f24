"""Arrow list columns to arrays and back. Rows are views of the column's own buffer."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import Error


def _is_any(value: Any, *classes: str) -> bool:
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(value, tuple(getattr(arrow, name) for name in classes))


class Row:
    """One row of a column. It is read later, so that its faults are reported with its name and number."""

    __slots__ = ("column", "index")

    def __init__(self, column: "Column", index: int) -> None:
        self.column, self.index = column, index


class Column:
    """The levels of one Arrow array of nested lists."""

    def __init__(self, array: Any) -> None:
        import pyarrow as pa

        self.offsets: list[NDArray[Any]] = []
        self.nulls: list[NDArray[Any] | None] = []
        if isinstance(array, pa.FixedShapeTensorArray):
            self.values, self.nulls = array.to_numpy_ndarray(), [None]
            return
        while True:
            self.nulls.append(array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None)
            # `values` is the whole buffer, also when the array is a slice.
            if pa.types.is_fixed_size_list(array.type):
                self.offsets.append((array.offset + np.arange(len(array) + 1)) * array.type.list_size)
            elif pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
                self.offsets.append(array.offsets.to_numpy())
            else:
                break
            array = array.values
        if array.null_count and pa.types.is_primitive(array.type):
            array = array.fill_null(pa.scalar(0).cast(array.type))
        self.values = np.zeros(len(array)) if pa.types.is_null(array.type) else array.to_numpy(zero_copy_only=False)

    def read(self, start: int, end: int) -> NDArray[Any]:
        """These rows, which must have one shape, as one array."""
        shape = [end - start]
        for level, nulls in enumerate(self.nulls):
            if nulls is not None and nulls[start:end].any():
                raise Error("it holds a null")
            if level == len(self.offsets) or start == end:
                break
            bounds = self.offsets[level][start : end + 1]
            shape.append(int(bounds[1] - bounds[0]))
            if end - start > 1 and (np.diff(bounds) != shape[-1]).any():
                raise Error("it holds lists of different lengths")
            start, end = int(bounds[0]), int(bounds[-1])
        return self.values[start:end].reshape(*shape, *self.values.shape[1:])


def is_array(value: Any) -> bool:
    return isinstance(value, Row) or _is_any(value, "Array", "ChunkedArray", "Scalar")


def to_array(value: Any) -> NDArray[Any]:
    if isinstance(value, Row):
        return value.column.read(value.index, value.index + 1)[0, ...]
    if _is_any(value, "Scalar"):
        return to_array(Row(Column(sys.modules["pyarrow"].repeat(value, 1)), 0))
    whole = value.combine_chunks() if _is_any(value, "ChunkedArray") else value
    return Column(whole).read(0, len(whole))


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
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        column = pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), column)
    return column

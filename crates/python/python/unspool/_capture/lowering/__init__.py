"""ATen's operators as ONNX nodes.

Only those are here that have a node of their own, that make a view, or whose decomposition in PyTorch needs the value
of a size. A rule has its operator's signature, and serves all overloads of it. It may call other functions of PyTorch.
"""

from . import factories, indexing, layers, linear_algebra, pointwise, recurrent, reductions, shapes, windows
from .rules import RULES

__all__ = [
    "RULES",
    "factories",
    "indexing",
    "layers",
    "linear_algebra",
    "pointwise",
    "recurrent",
    "reductions",
    "shapes",
    "windows",
]

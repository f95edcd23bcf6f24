"""Writes ONNX's own tests of some operators as cases: operator_tests.py FOLDER OPERATOR...

Left out are the tests of training and of sampling, whose draws no runtime repeats, those with anything but tensors at
the model's boundary, and those with element types that Unspool does not have.
"""

import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from cases import Arrays, write_case
from onnx.backend.test.case.node import collect_testcases

ELEMENT_TYPES = ["FLOAT16", "FLOAT", "DOUBLE", "UINT8", "INT8", "INT16", "INT32", "INT64", "BOOL"]


def operators_of(graph: onnx.GraphProto) -> set[str]:
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return {node.domain + node.op_type for node in graph.node}.union(*map(operators_of, inner))


def named(ports: Iterable[onnx.ValueInfoProto], values: Sequence[Any]) -> Arrays:
    arrays = [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]
    return {port.name: array for port, array in zip(ports, arrays, strict=False)}


def main() -> None:
    folder, supported = Path(sys.argv[1]), set(sys.argv[2:]) - {"Bernoulli"}
    types = {onnx.TensorProto.DataType.Value(name) for name in ELEMENT_TYPES}
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        if test.model is None or test.data_sets is None or "training" in test.name or "_expanded" in test.name:
            continue
        graph = test.model.graph
        ports = [*graph.input, *graph.output]
        if operators_of(graph) <= supported and all(port.type.tensor_type.elem_type in types for port in ports):
            runs = [(named(graph.input, inputs), named(graph.output, outputs)) for inputs, outputs in test.data_sets]
            write_case(folder / test.name.removeprefix("test_"), test.model.SerializeToString(), runs)


if __name__ == "__main__":
    main()

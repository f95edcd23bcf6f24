"""What the package's tests share. `cargo xtask python` runs them against an installed wheel."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
import pytest
import torch

import unspool

CHECKOUT = Path(__file__).parents[3]
LENGTHS = 6, 1, 13, 3


def frames(width: int = 6, lengths: tuple[int, ...] = LENGTHS) -> list[dict[str, Any]]:
    return [{"x": torch.randn(length, width)} for length in lengths]


def words(lengths: tuple[int, ...] = LENGTHS) -> list[dict[str, Any]]:
    return [{"tokens": torch.randint(3, 20, [length])} for length in lengths]


def parsed(graph: str) -> unspool.Model:
    """From ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}')
    return unspool.load(model.SerializeToString())


def sums() -> unspool.Model:
    return parsed("(float[time, 2] x) => (y) { zero = Constant <value_int = 0> () y = CumSum(x, zero) }")


def leaves(result: Any, name: str, wanted: set[str]) -> Iterator[tuple[str, Any]]:
    if name in wanted:
        yield name, np.array([np.array(one) for one in result] if isinstance(result, list) else result)
    elif result is not None:
        for key, part in result.items() if isinstance(result, dict) else enumerate(result):
            yield from leaves(part, f"{name}.{key}", wanted)


def assert_same(got: dict[str, Any], expected: dict[str, Any], where: str = "") -> None:
    assert got.keys() == expected.keys()
    for name, want in expected.items():
        if want.shape == (0,):
            assert len(got[name]) == 0, f"{name} {where}"
            continue
        assert (got[name].shape, got[name].dtype.kind) == (want.shape, want.dtype.kind), f"{name} {where}"
        np.testing.assert_allclose(got[name], want, rtol=2e-4, atol=2e-4, err_msg=f"{name} {where}")


@pytest.fixture(autouse=True)
def seeded() -> None:
    torch.manual_seed(0)


@pytest.fixture
def captures() -> Callable[..., unspool.Model]:
    """Captures on the first example, and compares with PyTorch on all: alone, exported and batched."""

    def check(
        function: Any, examples: list[dict[str, Any]], axes: Any = None, *, gpu: bool = False, batches: bool = True
    ) -> unspool.Model:
        axes = axes or {name: {0: "time"} for name in examples[0]}
        model = unspool.from_torch(function, kwargs=examples[0], dynamic_axes=axes)
        names = [port.name for port in model.outputs]
        function = function.eval() if isinstance(function, torch.nn.Module) else function
        with torch.no_grad():
            results = [function(**{name: x.clone() for name, x in example.items()}) for example in examples]
        expected = [dict(leaves(result, "output", set(names))) for result in results]
        peer = onnxruntime.InferenceSession(model.to_onnx(opset=18))
        for example, want in zip(examples, expected, strict=True):
            outputs = peer.run(names, {name: x.numpy() for name, x in example.items()})
            assert_same(dict(zip(names, outputs, strict=True)), want, "exported")
        labels = {label for own in axes.values() for label in own.values()}
        for form, one in {"alone": model, **({"batched": model.batch(ragged=labels)} if batches else {})}.items():
            for device in ("cpu", "gpu") if gpu else ("cpu",):
                session = unspool.Session(one, device)
                results = session.map(examples) if form == "batched" else map(session.run, examples)
                for got, want in zip(results, expected, strict=True):
                    assert_same(got, want, f"{form} on {device}")
        return model

    return check

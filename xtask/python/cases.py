"""The folder of one test case: `model.onnx`, and pairs of `inputs-N.npz` and `expected-N.npz`."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

Arrays = Mapping[str, np.ndarray]


def save_arrays(path: Path, arrays: Arrays) -> None:
    # `np.savez` takes the names as keywords, where they can collide with its own.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)


def write_case(folder: Path, model: bytes, runs: list[tuple[Arrays, Arrays]]) -> None:
    """Writes the model last, so that a folder that has it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, (inputs, expected) in enumerate(runs):
        save_arrays(folder / f"inputs-{index}.npz", inputs)
        save_arrays(folder / f"expected-{index}.npz", expected)
    (folder / "model.part").write_bytes(model)
    (folder / "model.part").replace(folder / "model.onnx")

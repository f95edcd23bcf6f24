"""ONNX Runtime's side of the quantised workload.

quantised.py write FLOAT.onnx OUT.onnx    quantises a model
quantised.py memory FOLDER                prints the bytes by which its workload grows the process
"""

import logging
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def resident_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))


def main() -> None:
    if sys.argv[1] == "write":
        from onnxruntime.quantization import quantize_dynamic

        logging.disable(logging.WARNING)
        # With all 8 bits, ONNX Runtime's sums saturate on processors without VNNI. The speed is the same.
        quantize_dynamic(sys.argv[2], sys.argv[3], reduce_range=True)
        return
    folder = Path(sys.argv[2])
    inputs = dict(np.load(folder / "inputs.npz"))
    before = resident_bytes()
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    session.run(None, inputs)
    print(resident_bytes() - before)


if __name__ == "__main__":
    main()

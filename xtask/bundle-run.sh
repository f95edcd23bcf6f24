#!/bin/sh
# Runs the GPU conformance tests, the benchmark, and the tuning of one model. Any arguments go to the benchmark.
# The peers are whichever of PyTorch and ONNX Runtime `python3` has.
set -eu
cd "$(dirname "$0")"
tar -xzf programs.tar.gz
./unspool devices
./tests gpu::
./bench --models models --chart ratios.svg "$@"
./unspool bench models/silero-vad/model.onnx --input models/silero-vad/inputs-2.npz --device gpu --tune --profile

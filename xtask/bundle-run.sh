#!/bin/sh
# Runs the GPU tests, the benchmark, and the tuning of one model, and writes all that they print to report.md.
# Any arguments go to the benchmark. The peers are whichever of PyTorch and ONNX Runtime `python3` has.
set -eu
cd "$(dirname "$0")"
tar -xzf programs.tar.gz
# The figures are of the default tuning, whatever has been saved on this host.
export UNSPOOL_CACHE=no-cache

# Runs a command under a heading. A failure is part of the report, and what follows may still work.
section() {
    printf '\n## %s\n\n%s\n' "$1" "$2"
    fence=$2
    shift 2
    "$@" 2>&1 || echo "FAILED with status $?"
    echo "$fence"
}

{
    echo "# Unspool on this GPU"
    section "System" '```' uname -srm
    section "Version" '```' ./unspool --version
    section "Adapters" '```' ./unspool devices
    section "Tests" '```' ./tests gpu:: --quiet
    section "Benchmark" '' ./bench --models models --chart ratios.svg "$@"
    section "Tuning Silero VAD" '```' ./unspool bench models/silero-vad/model.onnx \
        --input models/silero-vad/inputs-2.npz --device gpu --tune --profile
} | tee report.md
echo "The report is $PWD/report.md. Please attach it to an issue."
! grep -q '^FAILED with status' report.md

"""The `unspool` command."""

import logging
import signal
import sys

from . import _native
from ._check import point_to_onnxruntime


def main() -> int:
    logging.basicConfig(format="warning: %(message)s")
    # The command has its own handler, which removes unfinished files.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    point_to_onnxruntime()
    return _native.command(["unspool", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())

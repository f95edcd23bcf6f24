"""A progress bar on stderr, which needs no other package."""

import math
import sys
import time
from datetime import timedelta

WIDTH = 24
# In seconds: how long a job must take for a bar to appear by itself, and the time between updates.
PATIENCE, INTERVAL = 1.0, 0.1


def _is_watched() -> bool:
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return is_terminal or "ipykernel" in sys.modules


class Bar:
    """With `wanted` None it appears on a terminal or in a notebook, once the job has taken a while."""

    def __init__(self, total: int | None, wanted: bool | None) -> None:
        self.total = total
        self.done = 0
        self.began = time.monotonic()
        self.is_drawn = False
        # When it is drawn next, in seconds since it began.
        self.due = 0.0 if wanted else PATIENCE if wanted is None and _is_watched() else math.inf

    def advance(self, count: int) -> None:
        self.done += count
        if time.monotonic() - self.began >= self.due:
            self.draw("")

    def close(self) -> None:
        if self.is_drawn:
            self.draw("\n")

    def draw(self, end: str) -> None:
        elapsed = time.monotonic() - self.began
        rate = self.done / max(elapsed, 1e-9)
        line = f"{self.done:,} examples, {rate:,.0f}/s"
        if self.total and self.done:
            left = timedelta(seconds=round((self.total - self.done) / rate))
            filled = "#" * (WIDTH * self.done // self.total)
            line = f"[{filled:{WIDTH}}] {self.done:,}/{self.total:,}, {left} left"
        print(f"\r{line:60}", end=end, file=sys.stderr, flush=True)
        self.due = elapsed + INTERVAL
        self.is_drawn = True

"""Progress messages on standard error, for a command that takes long."""

import sys
import time

QUIET_SECONDS = 2.0
_REPEAT_SECONDS = 10.0


class Ticker:
    """Prints a new stage at most every QUIET_SECONDS, and repeats one that lasts long."""

    def __init__(self) -> None:
        self._started = self._printed = time.monotonic()
        self._stage = ""

    def __call__(self, stage: str) -> None:
        now = time.monotonic()
        if now - self._printed >= (_REPEAT_SECONDS if stage == self._stage else QUIET_SECONDS):
            self._printed, self._stage = now, stage
            print(f"mxshim: {now - self._started:.0f} s, {stage}", file=sys.stderr)

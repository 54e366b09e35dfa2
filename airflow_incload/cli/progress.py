"""Shows progress: a bar on a terminal, and otherwise a line every 15 seconds."""

from __future__ import annotations

import logging
import shutil
import sys
from typing import TextIO

from airflow_incload.core.run import Run

_WIDTH = 20
_ERASE = "\r\x1b[K"


class ProgressBar(logging.Handler):
    """Draws the bar. It prints the log's warnings too, so that they do not run into the bar."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = 1
        self.done = 0
        self.on_terminal = sys.stderr.isatty()
        self.every = 0.1 if self.on_terminal else 15

    def show(self, run: Run, seconds: float) -> None:
        doing = f"{run.progress} after {seconds:.0f} s"
        if not self.on_terminal:
            self.say(f"still {doing}", sys.stderr)
            return
        number = min(self.done + 1, self.tables)
        share = run.ranges.progress.share if run.ranges else None
        if not share:
            share = max(number - 1, 0) / max(self.tables, 1)
        filled = int(_WIDTH * share)
        # A moving mark in the unfilled part shows that work continues.
        mark = filled + int(seconds * 10) % (_WIDTH - filled)
        bar = "".join("#" if cell < filled or cell == mark else "." for cell in range(_WIDTH))
        line = f"[{bar}] {number}/{self.tables} {doing}"
        print(_ERASE + line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)

    def say(self, text: str, out: TextIO | None) -> None:
        if self.on_terminal:
            print(_ERASE, end="", file=sys.stderr, flush=True)
        if out:
            print(text, file=out, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), sys.stderr)

"""A line on the terminal that says what a long command is doing. Pipes and logs get none of it."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1


@contextmanager
def working(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show `description` while the block runs, if it takes long. It gives a function that takes (done, total)."""
    line = _ProgressLine(description)
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield line.count
        return
    painter = threading.Thread(target=line.paint_until_finished, daemon=True)
    painter.start()
    try:
        yield line.count
    finally:
        line.finished.set()
        painter.join()


class _ProgressLine:
    def __init__(self, description: str) -> None:
        self.finished = threading.Event()
        self._description = description
        self._done, self._total = 0, 0

    def count(self, done: int, total: int) -> None:
        self._done, self._total = done, total

    def paint_until_finished(self) -> None:
        if self.finished.wait(_QUIET_SECONDS):
            return  # so short work does not even import rich
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            task = progress.add_task(self._description)
            while not self.finished.wait(_REDRAW_SECONDS):
                counted = f" {self._done}/{self._total}" if self._done < self._total else ""
                progress.update(task, description=self._description + counted)

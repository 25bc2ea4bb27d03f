"""Progress on standard error: bars on a terminal, plain lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

_LOG_INTERVAL_SECONDS = 20.0
_ANNOUNCE_SECONDS = 3.0


class Progress:
    def __init__(self, limit_seconds: float, started: float, enabled: bool = True) -> None:
        # The stream is bound now, since capture redirects sys.stderr.
        self._console = Console(
            file=sys.stderr, quiet=not enabled, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
        # No auto_refresh: a refresh thread would disturb latency measurements.
        self._bars = Bars(
            *columns, console=self._console, transient=True, auto_refresh=False, disable=not self._console.is_terminal
        )
        self._started = started
        self._announced: set[str] = set()
        self._total_task = self._bars.add_task("time limit", total=limit_seconds)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    @property
    def elapsed(self) -> float:
        """Seconds of the time limit used so far. A resumed run sets it."""
        return time.monotonic() - self._started

    @elapsed.setter
    def elapsed(self, seconds: float) -> None:
        self._started = time.monotonic() - seconds

    def log_message(self, message: str) -> None:
        """Print `message` with the elapsed time."""
        minutes, seconds = divmod(round(self.elapsed), 60)
        self._console.print(f"[{minutes}:{seconds:02}] {message}")

    @contextmanager
    def announce_if_slow(self, message: str) -> Iterator[None]:
        """Print `message` once the block has taken a noticeable time, so that a quick error is the only output."""
        timer = threading.Timer(_ANNOUNCE_SECONDS, self.log_message, [message])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    @contextmanager
    def open_bar(self, description: str) -> Iterator[Callable[[float], None]]:
        """Show a progress bar, and yield a callback that takes the completed fraction, from 0 to 1."""
        if not self._console.is_terminal and description not in self._announced:  # log repeated stages once
            self._announced.add(description)
            self.log_message(f"Started: {description}")
        task = self._bars.add_task(description, total=1.0)
        start_time = last_draw_time = time.monotonic()
        initial_fraction: float | None = None  # resumed work does not start at 0

        def update_progress(fraction: float) -> None:
            nonlocal last_draw_time, initial_fraction
            now, initial_fraction = time.monotonic(), fraction if initial_fraction is None else initial_fraction
            if now - last_draw_time > (0.25 if self._console.is_terminal else _LOG_INTERVAL_SECONDS):
                last_draw_time = now
                self._bars.update(task, completed=fraction)
                self._bars.update(self._total_task, completed=self.elapsed, refresh=True)
                if not self._console.is_terminal and fraction > initial_fraction:
                    seconds_left = (now - start_time) * (1 - fraction) / (fraction - initial_fraction)
                    self.log_message(f"{description}: {fraction:.0%}, {seconds_left:.0f} s left")

        try:
            yield update_progress
        finally:
            self._bars.remove_task(task)

"""Shows a run's progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from typing import Any

from tqdm import tqdm

from rollpack.jobs.pool import Status

_FIRST_LINE_SECONDS, _LINE_SECONDS = 5, 30
_RATE_SECONDS = 10


class Progress:
    def __init__(self) -> None:
        self._bar: Any = None
        self._history: deque[tuple[float, int]] = deque()
        self._line_at: float | None = None

    def __call__(self, status: Status) -> None:
        now = time.monotonic()
        if status.simulated_steps:
            self._history.append((now, status.simulated_steps))
        while len(self._history) > 2 and now - self._history[0][0] > _RATE_SECONDS:
            self._history.popleft()
        left = status.steps_left
        fraction = 0.0 if left is None else status.steps / max(status.steps + left, 1)
        if sys.stderr.isatty():
            self._draw(status, fraction)
        else:
            self._line_at = self._line_at or now + _FIRST_LINE_SECONDS
            if status.over or now >= self._line_at:
                share = "" if left is None else f"{fraction:.0%}, "
                print(f"{status.label}: {share}{self._facts(status)}", file=sys.stderr, flush=True)
                self._line_at = now + _LINE_SECONDS
        if status.over:
            self._bar, self._line_at = None, None
            self._history.clear()

    def _draw(self, status: Status, fraction: float) -> None:
        if self._bar is None:
            layout = "{desc} {percentage:3.0f}%|{bar}| {unit}"
            self._bar = tqdm(desc=status.label, total=1, bar_format=layout, unit="starting", dynamic_ncols=True)
        self._bar.n, self._bar.unit = fraction, self._facts(status, brief=True)
        self._bar.refresh()
        if status.over:
            self._bar.close()

    def _facts(self, status: Status, brief: bool = False) -> str:
        facts = [] if brief else [f"{status.episodes:,} episodes", f"{status.steps:,} steps"]
        rate = 0.0
        if self._history and (seconds := self._history[-1][0] - self._history[0][0]):
            rate = (self._history[-1][1] - self._history[0][1]) / seconds
        if rate:
            facts.append(f"{rate:,.0f} steps/s")
        if status.new_episodes:
            facts.append(f"return {status.new_return_sum / status.new_episodes:,.1f}")
        if rate and not status.over:
            facts.append(f"{'?' if status.steps_left is None else tqdm.format_interval(status.steps_left / rate)} left")
        return ", ".join(facts) or "starting"

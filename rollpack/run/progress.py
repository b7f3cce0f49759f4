"""How far a job has got, and how that is shown: as a bar on a terminal, and as plain lines anywhere else."""

import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tqdm import tqdm

_SECONDS_TO_FIRST_LINE = 5
_SECONDS_BETWEEN_LINES = 30
_RATE_WINDOW_SECONDS = 10


@dataclass(eq=False)
class Progress:
    """How the work on one source stands."""

    label: str
    episodes: int = 0  # These two count what is within the budget, including the work of earlier runs.
    steps: int = 0
    steps_left: float | None = None  # It is an estimate, or None while there is nothing to base one on.
    simulated_steps: int = 0  # These are of this run alone, including any that turn out to lie past the budget.
    new_episodes: int = 0
    new_return_sum: float = 0.0
    rejects: int = 0  # `keep` has left out this many of the new episodes, which have this many steps.
    rejected_steps: int = 0
    first_step_at: float | None = None  # It is a reading of time.monotonic.
    working_seconds: float = 0.0  # This is summed over the workers.
    env_making_seconds: float = 0.0  # Replacing environment objects has taken this much of that.
    over: bool = False


ShowProgress: TypeAlias = Callable[[Progress], None]


def show_nothing(_progress: Progress) -> None:
    pass


class _Reading(NamedTuple):
    time: float
    simulated_steps: int


class ProgressDisplay:
    """Shows progress on standard error. Call it as often as there is news, for any number of sources at a time."""

    def __init__(self) -> None:
        self._displays: dict[Progress, _DisplayOfOneSource] = defaultdict(_DisplayOfOneSource)

    def __call__(self, progress: Progress) -> None:
        self._displays[progress].show(progress)
        if progress.over:
            del self._displays[progress]


class _DisplayOfOneSource:
    def __init__(self) -> None:
        self._bar: Any = None
        self._recent: deque[_Reading] = deque()
        self._next_line_at: float | None = None

    def show(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.simulated_steps:
            self._recent.append(_Reading(now, progress.simulated_steps))
        while len(self._recent) > 2 and now - self._recent[0].time > _RATE_WINDOW_SECONDS:
            self._recent.popleft()
        left = progress.steps_left
        fraction = 0.0 if left is None else progress.steps / max(progress.steps + left, 1)
        if sys.stderr.isatty():
            self._draw_bar(progress, fraction)
        else:
            self._print_line_if_due(progress, fraction, now)

    def _draw_bar(self, progress: Progress, fraction: float) -> None:
        # The text goes in tqdm's `unit`, because its `postfix` would put a comma before it.
        if self._bar is None:
            layout = "{desc} {percentage:3.0f}%|{bar}| {unit}"
            self._bar = tqdm(desc=progress.label, total=1, bar_format=layout, unit="starting", dynamic_ncols=True)
        self._bar.n = fraction
        self._bar.unit = ", ".join(self._pace(progress)) or "starting"
        self._bar.refresh()
        if progress.over:
            self._bar.close()

    def _print_line_if_due(self, progress: Progress, fraction: float, now: float) -> None:
        if self._next_line_at is None:
            self._next_line_at = now + _SECONDS_TO_FIRST_LINE
        if progress.over or now >= self._next_line_at:
            facts = [] if progress.steps_left is None else [f"{fraction:.0%}"]
            facts += [f"{progress.episodes:,} episodes", f"{progress.steps:,} steps", *self._pace(progress)]
            print(f"{progress.label}: {', '.join(facts)}", file=sys.stderr, flush=True)
            self._next_line_at = now + _SECONDS_BETWEEN_LINES

    def _pace(self, progress: Progress) -> list[str]:
        rate = self._steps_per_second()
        facts = [f"{rate:,.0f} steps/s"] if rate else []
        if progress.new_episodes:
            facts.append(f"return {progress.new_return_sum / progress.new_episodes:,.1f}")
        if progress.rejects:
            facts.append(f"{progress.rejects:,} rejected")
        if rate and not progress.over:
            kept_rate = rate * (1 - progress.rejected_steps / progress.simulated_steps)
            is_known = progress.steps_left is not None and kept_rate
            time_left = tqdm.format_interval((progress.steps_left or 0) / kept_rate) if is_known else "?"
            facts.append(f"{time_left} left")
        return facts

    def _steps_per_second(self) -> float:
        if not self._recent:
            return 0.0
        first, last = self._recent[0], self._recent[-1]
        seconds = last.time - first.time
        return (last.simulated_steps - first.simulated_steps) / seconds if seconds else 0.0

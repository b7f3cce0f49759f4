"""A part is the share of a dataset's episodes that one job of several makes."""

import re
from typing import NamedTuple

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema.budget import Budget
from rollpack.errors import InputError


class Part(NamedTuple):
    """Part 1 of 3 has the ids 1, 4, 7 and so on."""

    number: int = 0
    of: int = 1

    def share(self, budget: Budget) -> Budget:
        episodes = None if budget.episodes is None else len(range(self.number, budget.episodes, self.of))
        steps = None if budget.steps is None else divide_rounding_up(budget.steps, self.of)
        return Budget(episodes, steps)


WHOLE = Part()


def parse_part(text: str | None) -> Part | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(text))
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--part takes I/N with I from 0 to N-1, as in 0/4, not {text}.")
    return Part(int(match[1]), int(match[2]))

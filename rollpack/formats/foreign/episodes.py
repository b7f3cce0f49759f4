"""What the reader of a format hands over."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import DEFAULT_SOURCE
from rollpack.dataset.schema.spaces import Space
from rollpack.errors import InputError, RollpackError, one_line


@dataclass
class ForeignEpisode:
    """An episode of T steps. Each array may also be a list, or anything that rows.py can read a slice of."""

    name: str  # Errors call it this, as in "episode 3".
    observations: Any  # They are nested as their space is. Each array has T+1 rows, or T if the final one is lost.
    actions: Any
    rewards: Any = None  # It is None if the source has none.
    terminations: Any = None
    truncations: Any = None
    log_probs: Any = None
    pixels: Any = None  # It may be a dict by camera. This and `sim_state` have as many rows as the observations.
    sim_state: Any = None
    infos: dict[str, Any] = field(default_factory=dict)  # Each array has T rows, or T+1 if it begins at the reset.
    source: str = DEFAULT_SOURCE
    seed: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    has_final_observation: bool = True  # If false, a row T+1 of the observations only fills the place.
    variation: dict[str, Any] = field(default_factory=dict)  # Each is one value, for the whole episode.


class Notes:
    """Counts what there is to say about how the source was read, for the summary and the card."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, sentence: str) -> None:
        """A sentence that has EPISODES in it gets the number of times that it was added in that place."""
        self._counts[sentence] += 1

    def sentences(self) -> list[str]:
        return [
            sentence.replace("EPISODES", f"{count:,} episode{'' if count == 1 else 's'}", 1)
            for sentence, count in self._counts.items()
        ]


class ReadContext(NamedTuple):
    """What a reader is given for one pass through its episodes."""

    env_id: str | None
    time_limit: int | None
    notes: Notes


@dataclass
class ForeignDataset:
    """A dataset of another format: how to read its episodes, and what it says of itself."""

    name: str  # Errors call it this.
    episodes: Callable[[ReadContext], Iterable[ForeignEpisode]]
    origin: Origin
    env_id: str | None = None
    observation_space: Space | None = None  # Without one, it follows from the environment, or else from the data.
    action_space: Space | None = None
    can_be_read_again: bool = True
    masks_all_infos: bool = False


def malformed(dataset_name: object, episode_name: str, fault: ValueError) -> InputError:
    """The error for a faulty episode. The fault's text is the rest of a sentence about the episode."""
    return InputError(f"In {dataset_name}, {episode_name} {fault}.")


@contextmanager
def naming_faults(dataset_name: object, episode_name: str) -> Iterator[None]:
    """Names the episode in any error that a reader meets. A library's own exception is quoted."""
    try:
        yield
    except RollpackError:
        raise
    except Exception as error:
        fault = error if type(error) is ValueError else ValueError(f"cannot be read ({one_line(error)})")
        raise malformed(dataset_name, episode_name, fault) from error

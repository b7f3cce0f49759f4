"""`checkpoint = "milestones"`, which turns one source into a source for each checkpoint saved during training."""

from rollpack.common.settings import changed
from rollpack.errors import InputError
from rollpack.policies.formats import FORMATS, format_of_folder
from rollpack.policies.references import open_location
from rollpack.recipes.schema import Source
from rollpack.recipes.sources import is_same_policy


def expand_milestones(name: str, source: Source, recorded: dict[str, Source]) -> dict[str, Source]:
    """The new sources are named NAME-STEPS, and share the budget equally. Any other source is returned as it is.

    `recorded` has the sources of the dataset that is being resumed.
    """
    if source.checkpoint != "milestones":
        return {name: source}
    # Training may have saved more milestones since the dataset began, and those must not join it.
    checkpoints = _recorded_milestones(name, source, recorded) or _present_milestones(name, source)
    count = len(checkpoints)
    if any(limit is not None and limit < count for limit in source.budget):
        raise InputError(f"Source {name} has {count} milestones, more than its budget. Raise the budget.")

    def share(limit: int | None, position: int) -> int | None:
        """What does not divide evenly goes to the first ones."""
        return None if limit is None else len(range(position, limit, count))

    return {
        member: changed(
            source, checkpoint=file, episodes=share(source.episodes, position), steps=share(source.steps, position)
        )
        for position, (member, file) in enumerate(sorted(checkpoints.items()))
    }


def _recorded_milestones(name: str, source: Source, recorded: dict[str, Source]) -> dict[str, str]:
    found = {}
    for member, earlier in recorded.items():
        checkpoint = str(earlier.checkpoint)
        is_milestone = any(policy_format.is_milestone(checkpoint) for policy_format in FORMATS)
        if is_milestone and member.rpartition("-")[0] == name and is_same_policy(source, earlier):
            found[member] = checkpoint
    return found


def _present_milestones(name: str, source: Source) -> dict[str, str]:
    location = open_location(str(source.policy), source.revision)
    files = location.files()
    steps_by_file = format_of_folder(files, location.name).milestones(files, source.policy_index, location.name)
    # The steps are padded so that the names sort in order of training, and the name is cut to leave room for them.
    return {f"{name:.50}-{steps:012d}": file for file, steps in steps_by_file.items()}

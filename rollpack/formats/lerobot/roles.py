"""Says which column each feature of a LeRobot dataset becomes."""

import re
from collections.abc import Collection

from rollpack.dataset.schema.spaces import column_path

# These only say where a frame lies.
POSITIONS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
# Where the task changes during an episode, its metadata has each `step` and `value` under this key.
TASK_CHANGES = "task_changes"
# Each of these columns is the first of its features that a dataset has. Ports of Open X have the later names.
_SINGLE_COLUMNS = {
    "actions": ("action", "actions"),
    "rewards": ("next.reward", "reward", "rewards"),
    "terminations": ("next.done", "done", "is_terminal"),
    "truncations": ("next.truncated", "truncated"),
    "infos/success": ("success", "next.success"),
}


def paths_of(keys: Collection[str], camera_keys: Collection[str], stated: dict[str, str]) -> dict[str, str]:
    """The column of each feature, by its key. rollpack's own export has `stated` what most of them were.

    There, a feature that only repeats others has an empty path, and is left out.
    """
    paths = {key: path for key, path in stated.items() if key in keys}
    cameras = [key for key in camera_keys if key not in paths]

    def unplaced(pattern: str = "") -> list[str]:
        return [key for key in keys if re.match(pattern, key) and key not in (*paths, *cameras, *POSITIONS)]

    def lacks(column: str) -> bool:
        return not any(path == column or path.startswith(f"{column}/") for path in paths.values())

    for column, candidates in _SINGLE_COLUMNS.items():
        present = [key for key in candidates if key in unplaced()]
        if present and lacks(column):
            paths[present[0]] = column
    if lacks("actions"):
        paths |= _under("actions", unplaced(r"actions?\."), r"actions?\.")
    if lacks("observations"):
        states = unplaced(r"observations?\.") or unplaced(r"states?(\.|$)")
        is_flat = states in (["observation.state"], ["state"])
        paths |= {states[0]: "observations"} if is_flat else _under("observations", states, r"(observation|state)s?\.")
    paths |= _under("observations" if lacks("observations") else "pixels", cameras, r"(observations?\.)?(images?\.)?")
    return {key: path for key, path in paths.items() if path} | _under("infos", unplaced(), "")


def _under(root: str, keys: list[str], prefix: str) -> dict[str, str]:
    """Names columns after their features. The prefix is left out, unless two would then have the same name."""
    names = [re.sub(f"^{prefix}", "", key) for key in keys]
    names = names if len(set(names)) == len(names) else keys
    return {key: column_path(root, (name,)) for key, name in zip(keys, names, strict=True)}

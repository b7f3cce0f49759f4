"""Synthetic demonstrations of a robot arm, and their recording by LeRobot's own writer.

`python tests/support/robot_demos.py FOLDER` made the datasets in tests/formats/lerobot/frozen/. It ran under
LeRobot 0.3.3 for v2.1, and under LeRobot 0.7.1 for v3.0.
"""

import inspect
import shutil
import sys
from pathlib import Path

import numpy as np

LENGTHS = (5, 7, 4)
TASKS = ("Lift the cube.", "Öffne die Tür.", "Lift the cube.")
FPS = 30
JOINTS = ["shoulder", "elbow", "gripper"]
AXES = ["height", "width", "channels"]
FEATURES = {
    "observation.state": {"dtype": "float32", "shape": (3,), "names": JOINTS},
    "action": {"dtype": "float32", "shape": (3,), "names": JOINTS},
    "observation.images.top": {"dtype": "video", "shape": (64, 96, 3), "names": AXES},
    "observation.images.wrist": {"dtype": "image", "shape": (6, 8, 3), "names": AXES},
}


def picture(episode, step, shape):
    """A plain colour, far enough from that of any other frame to be told apart after lossy encoding."""
    return np.full(shape, (20 + 30 * step, 30 + 90 * episode, 100), np.uint8)


def frame(episode, step):
    state = np.float32([episode, step, 0.1])
    pictures = {key: picture(episode, step, feature["shape"]) for key, feature in FEATURES.items() if "images" in key}
    return {"observation.state": state, "action": -state, **pictures, "task": TASKS[episode]}


def record(folder, features, episodes, **options):
    """Writes episodes, each of which is a list of frames."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset.create("lab/demos", FPS, features, root=folder, robot_type="arm", **options)
    takes_task_apart = "task" in inspect.signature(dataset.add_frame).parameters
    for frames in episodes:
        for values in map(dict, frames):
            dataset.add_frame(values, **{"task": values.pop("task")} if takes_task_apart else {})
        dataset.save_episode()
    if hasattr(dataset, "finalize"):
        dataset.finalize()
    shutil.rmtree(Path(folder, "images"), ignore_errors=True)
    return folder


if __name__ == "__main__":
    record(sys.argv[1], FEATURES, [[frame(each, step) for step in range(n)] for each, n in enumerate(LENGTHS)])

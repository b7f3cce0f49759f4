"""Copies an experiment into the package as demo:NAME, without its optimiser state.

python scripts/bundle_policy.py train_dir/hopper hopper
"""

import argparse
import shutil
from pathlib import Path

import torch

from rollpack.policies.references import FolderLocation
from rollpack.policies.safe_loading import TorchFile, as_array
from rollpack.policies.sample_factory.format import SampleFactoryFormat

DEMOS = Path(__file__).parents[1] / "rollpack" / "policies" / "demos"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", type=Path)
    parser.add_argument("name")
    arguments = parser.parse_args()
    for name in SampleFactoryFormat().checkpoints(FolderLocation(arguments.experiment).files()):
        source, target = arguments.experiment / name, DEMOS / arguments.name / name
        file = TorchFile(source.read_bytes(), source)
        model = {key: torch.from_numpy(array) for key, array in file.arrays(file.root["model"]).items()}
        target.parent.mkdir(parents=True, exist_ok=True)
        facts = {key: as_array(file.root[key]).item() for key in ("train_step", "env_steps", "best_performance")}
        torch.save({"model": model, **facts}, target)
    shutil.copyfile(arguments.experiment / "config.json", DEMOS / arguments.name / "config.json")


if __name__ == "__main__":
    main()

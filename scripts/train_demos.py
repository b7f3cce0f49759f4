"""Trains the bundled policies, with the flags that their config.json files record.

Needs the extra [dev-sample-factory]. On one core, Doom takes 4 minutes, Hopper 25 and Pong 85. Then:

    python scripts/train_demos.py hopper
    python scripts/bundle_policy.py train_dir/hopper hopper

Further arguments go to Sample Factory. Training is not reproducible to the bit.
"""

import importlib
import json
import shlex
import sys
from pathlib import Path

import gymnasium

DEMOS = Path(__file__).parents[1] / "rollpack" / "policies" / "demos"
TRAINERS = {
    "pong": "sf_examples.envpool.atari.train_envpool_atari",
    "hopper": "sf_examples.envpool.mujoco.train_envpool_mujoco",
    "doom": "sf_examples.vizdoom.train_vizdoom",
}

# Under Gymnasium 0.29, closing an EnvPool environment raises. Here, so that it holds in spawned processes too.
gymnasium.Wrapper.close = lambda _: None


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TRAINERS:
        sys.exit(__doc__)
    name, *more = sys.argv[1:]
    sys.argv[1:] = [*shlex.split(json.loads((DEMOS / name / "config.json").read_text())["command_line"]), *more]
    sys.exit(importlib.import_module(TRAINERS[name]).main())


if __name__ == "__main__":
    main()

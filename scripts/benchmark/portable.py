"""Times whole `rollpack collect` commands with and without `portable`, in turns."""

import argparse
import statistics
import tempfile
from pathlib import Path

from collect import HERE, output_of, run_rollpack
from workloads import WORKLOADS

STEPS = {"halfcheetah": "1.5M", "hopper": "700k", "breakout": "80k", "pong": "100k"}


def steps_a_second(policy, scratch, steps, portable):
    return run_rollpack(policy, Path(scratch, "dataset"), steps, "--set", f"portable={portable}")["rollpack"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(STEPS), help=", ".join(STEPS))
    parser.add_argument("--sample-factory-python", default=".venv-sf/bin/python")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads:
            output_of([arguments.sample_factory_python, HERE / "peer_sample_factory.py", "prepare", name, scratch])
            policy = WORKLOADS[name].experiment(Path(scratch))
            pairs = [
                [steps_a_second(policy, scratch, STEPS[name], portable) for portable in (False, True)]
                for _ in range(arguments.repeats)
            ]
            default, portable = map(statistics.median, zip(*pairs, strict=True))
            shares = [portable / default for default, portable in pairs]
            each_share = ", ".join(f"{share:.0%}" for share in shares)
            print(
                f"{name}: {default:,.0f} steps a second by default, and {portable:,.0f} portably, "
                f"which is {statistics.median(shares):.0%} ({each_share})",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Commands of many small parts: a suite of one-game tasks, and many sources."""

import argparse
import statistics
import tempfile
from pathlib import Path

from commands import timed_collect

from rollpack.run.machine import usable_cores

REPEATS = 3
EIGHT_GAMES = 'policy = "demo:pong"\nenv.id = "atari_pong"\nepisodes = 1\n' + "".join(
    f"tasks.game{number}.seed = {number}\n" for number in range(8)
)
MANY_SOURCES = 'policy = "random"\nenv.id = "CartPole-v1"\n' + "".join(
    f"sources.source{number}.episodes = 1\n" for number in range(200)
)


def time_recipe(label, text, scratch):
    (scratch / "recipe.toml").write_text(text)
    runs = [timed_collect(scratch / "recipe.toml") for _ in range(REPEATS)]
    seconds, cpu_seconds, _ = map(statistics.median, zip(*runs, strict=True))
    busy = statistics.median(run.cpu_seconds / run.seconds / usable_cores() for run in runs)
    print(f"{label}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {busy:.0%} of the cores busy")


def main():
    cases = {
        "games": lambda scratch: time_recipe("Eight one-game tasks", EIGHT_GAMES, scratch),
        "sources": lambda scratch: time_recipe("200 one-episode sources", MANY_SOURCES, scratch),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[name](Path(scratch))


if __name__ == "__main__":
    main()

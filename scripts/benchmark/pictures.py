"""Whole commands that store pictures, with each `record.pixels.detail` in turn, and how much their pictures differ.

Meta-World's cases need its environment. With --sheet it times nothing, and draws the picture for the manual.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from commands import timed_collect
from PIL import Image, ImageDraw

import rollpack

DETAILS = ("full", "fast")
PICK_AND_PLACE = {"env.id": "metaworld_pick_place", "record.pixels.size": 128}
# Each has a policy, settings, and as many episodes as make a round of about two minutes on two cores.
CASES = {
    "hopper": ("demo:hopper", {"record.pixels.size": 64}, 30),
    "metaworld": ("expert", PICK_AND_PLACE, 16),
    "metaworld-corner": ("expert", PICK_AND_PLACE | {"record.pixels.camera": ["corner2"]}, 10),
}
ONLY_SHOWN = {
    name.lower(): ("random", {"env.id": f"{name}-v5", "record.pixels.size": 64}) for name in ("Ant", "Humanoid")
}
COMPARED_STEPS, SHOWN_STEP = 100, 20
SIDE, CAPTION = 256, 22


def pictures_of(policy, settings):
    """One episode's pictures in each detail."""
    found = []
    for detail in DETAILS:
        with tempfile.TemporaryDirectory() as folder:
            changes = {"record.pixels.detail": detail, "env.max_episode_steps": COMPARED_STEPS}
            pixels = rollpack.collect(policy, folder, episodes=1, workers=1, settings=settings | changes)[0].pixels
            found.append(next(iter(pixels.values())) if isinstance(pixels, dict) else pixels)
    return found


def mean_difference(full, fast):
    return np.abs(full.astype(int) - fast).mean()


def measure(name, rounds, scale):
    policy, settings, episodes = CASES[name]
    job = [policy, "--episodes", max(1, round(episodes * scale))]
    job += [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    runs = [[timed_collect(*job, "--set", f"record.pixels.detail={each}") for each in DETAILS] for _ in range(rounds)]
    full, fast = (statistics.median(run.seconds for run in each) for each in zip(*runs, strict=True))
    gain = statistics.median(slow.seconds / quick.seconds for slow, quick in runs)
    cpu_gain = statistics.median(slow.cpu_seconds / quick.cpu_seconds for slow, quick in runs)
    print(
        f"{name}: {runs[0][0].steps:,} steps take {full:.1f} s in full detail and {fast:.1f} s in fast, which is "
        f"{gain:.2f} times as fast ({cpu_gain:.2f} by CPU time). "
        f"The pixels differ by {mean_difference(*pictures_of(policy, settings)):.2f} of 255 on average.",
        flush=True,
    )


def draw_sheet(path):
    cases = sorted((CASES | ONLY_SHOWN).items())
    sheet = Image.new("RGB", (SIDE * len(cases), 2 * (SIDE + CAPTION)), "white")
    for column, (name, (policy, settings, *_)) in enumerate(cases):
        full, fast = pictures_of(policy, settings)
        captions = [f"{name}, {len(full[0])} px: full", f"fast: mean difference {mean_difference(full, fast):.2f}"]
        print(*captions, sep="; ")
        for row, (pictures, caption) in enumerate(zip((full, fast), captions, strict=True)):
            left, top = column * SIDE, row * (SIDE + CAPTION)
            picture = Image.fromarray(pictures[min(SHOWN_STEP, len(pictures) - 1)])
            sheet.paste(picture.resize((SIDE, SIDE), Image.Resampling.NEAREST), (left, top + CAPTION))
            ImageDraw.Draw(sheet).text((left + 4, top + 3), caption, "black", font_size=14)
    sheet.save(path, optimize=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of episodes")
    parser.add_argument("--sheet", type=Path, metavar="FILE.png")
    arguments = parser.parse_args()
    if arguments.sheet:
        return draw_sheet(arguments.sheet)
    for name in arguments.cases or CASES:
        measure(name, arguments.rounds, arguments.scale)


if __name__ == "__main__":
    main()

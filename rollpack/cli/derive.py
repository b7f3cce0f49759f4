"""Commands that make something from a dataset: replay, report, video, export and push."""

import time
from collections.abc import Sequence

import click

from rollpack import api
from rollpack.cli import printing
from rollpack.cli.options import (
    compression_option,
    help_option,
    import_option,
    quieten_tensorflow,
    results_only_on_stdout,
    trust_option,
    workers_option,
)
from rollpack.common.paths import user_path
from rollpack.errors import require
from rollpack.formats.registry import FORMATS

VIDEO_SIDE = 480


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("-o", "--output", required=True, metavar="DIR2", help="The folder to put the copy in.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set record.pixels, record.sim_state, record.infos, env.instruction or a key of [run].",
)
@workers_option
@compression_option
@import_option
@trust_option
@help_option
def replay(
    folder: str,
    output: str,
    settings: tuple[str, ...],
    workers: int | None,
    compression: str | None,
    imports: tuple[str, ...],
    trust: bool,
) -> None:
    """Copy a dataset, with other columns.

    It can add or drop cameras, simulator state and infos, and set the instruction.
    The stored seeds and actions are run through the simulator again, so the policy is not needed.
    """
    started = time.monotonic()
    from rollpack.jobs.replaying import run_replay
    from rollpack.recipes.request import overrides_of, parse_settings
    from rollpack.replay.copy import resolve_copy
    from rollpack.run.progress import ProgressDisplay

    overrides = overrides_of(workers=workers, compression=compression, settings=parse_settings(settings))
    original, copy = user_path(folder), user_path(output)
    require(original.resolve() != copy.resolve(), "A replay makes a copy, so -o must be another folder")
    with results_only_on_stdout():
        replay = resolve_copy(original, copy, overrides, imports, trust)
        dataset, work_done = run_replay(replay, copy, ProgressDisplay())
    printing.print_summary(copy, dataset, printing.describe_work(work_done, started))


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("-o", "--output", required=True, metavar="FILE.html", help="The page to write.")
@click.option(
    "--clips/--no-clips",
    default=True,
    help="Show clips of a few episodes, which takes most of the time. Default: yes.",
)
@import_option
@trust_option
@help_option
def report(folder: str, output: str, clips: bool, imports: tuple[str, ...], trust: bool) -> None:
    """Write a web page about a dataset, or a suite.

    It shows returns, actions, observations, clips, and warnings about anything that looks wrong.
    For a suite, it compares the datasets on one page.
    """
    from rollpack.dataset.storage.opening import open_dataset, suite_members
    from rollpack.dataset.storage.publishing import appearing_whole
    from rollpack.report.page import render_page
    from rollpack.report.suite_page import render_suite_page

    target = user_path(output)
    require(target.suffix.lower() in (".html", ".htm"), f"A report is a web page, so {target} must end in .html")
    path = user_path(folder).absolute()
    with results_only_on_stdout():
        if suite_members(path):
            page = render_suite_page(path, imports, trust, clips)
        else:
            page = render_page(open_dataset(path), imports, trust, clips)
    with appearing_whole(target, replace=True) as temporary:
        temporary.write_text(page, "utf-8", errors="replace")  # An instruction may hold half of a surrogate pair.
    click.echo(target)


@click.command()
@click.argument("folder", metavar="DIR")
@click.option(
    "--episode", type=int, default=0, show_default=True, metavar="K", help="The episode's position in the dataset."
)
@click.option("-o", "--output", required=True, metavar="FILE.mp4", help="The video to write.")
@click.option(
    "--size",
    type=click.IntRange(16, 4096),
    default=VIDEO_SIDE,
    show_default=True,
    help="The height and width of a MuJoCo video, in pixels.",
)
@import_option
@trust_option
@help_option
def video(folder: str, episode: int, output: str, size: int, imports: tuple[str, ...], trust: bool) -> None:
    """Save one episode as a video, in colour and at full resolution.

    It replays the episode. One that cannot be replayed, as in an import, is filmed from its stored frames.
    """
    make_video(folder, episode, output, size, imports, trust)


def make_video(folder: str, episode: int, output: str, side: int, imports: Sequence[str], trust: bool) -> None:
    from rollpack.dataset.storage.opening import open_single_dataset
    from rollpack.report.video import write_video

    with results_only_on_stdout():
        write_video(open_single_dataset(user_path(folder)), episode, user_path(output), side, imports, trust)
    click.echo(user_path(output))


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--to", "format_name", required=True, metavar="|".join(FORMATS), help="The format to write.")
@click.option("-o", "--output", required=True, metavar="PATH", help="The file or folder to make. It must not exist.")
@click.option("--codec", metavar="av1|h264|lossless", help="LeRobot: the codec of the videos. Default: av1.")
@click.option("--crf", type=int, metavar="N", help="LeRobot: a lower rate factor gives better pictures. Default: 30.")
@click.option("--fps", type=float, metavar="RATE", help="LeRobot: the steps in a second. Default: the task's own.")
@import_option
@trust_option
@help_option
def export(
    folder: str,
    format_name: str,
    output: str,
    codec: str | None,
    crf: int | None,
    fps: float | None,
    imports: tuple[str, ...],
    trust: bool,
) -> None:
    """Write a dataset, or a suite, in another library's format or as a thin file.

    A thin file leaves out what a replay can make again, such as Atari's frames. `rollpack import` expands it.
    """
    quieten_tensorflow()
    with results_only_on_stdout():
        api.export(folder, output, format_name, imports=imports, trust=trust, codec=codec, crf=crf, fps=fps)
    click.echo(user_path(output))


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("repository", metavar="OWNER/NAME")
@click.option("--public", is_flag=True, help="Make the repository public. Default: private.")
@click.option("--replace", is_flag=True, help="Let an export overwrite the one in the repository.")
@help_option
def push(folder: str, repository: str, public: bool, replace: bool) -> None:
    """Upload a dataset to the Hugging Face Hub.

    DIR may also be a suite, a thin file or an export.
    If the upload is interrupted, run it again: it sends only what the Hub lacks.
    """
    upload(folder, repository, public, replace)


def upload(folder: str, repository: str, public: bool, replace: bool = False) -> None:
    from rollpack.formats.hub.push import push as push_files

    click.echo(push_files(user_path(folder), repository, public, replace))

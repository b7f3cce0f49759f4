"""Commands that make something of a dataset: replay, report, video, export and push."""

import contextlib
import sys
import time
from typing import Any

import click

from rollpack.api import user_path
from rollpack.cli import output as out
from rollpack.cli.options import help_option, import_option, trust_option
from rollpack.errors import require

VIDEO_SIZE = 480


def _catalog(folder: str) -> Any:
    from rollpack.dataset.inventory import open_single

    return open_single(user_path(folder))


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("-o", "--output", required=True, metavar="DIR2")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="As in record.pixels=true.")
@click.option("--workers", type=int, metavar="W", help="Default: one for each usable core.")
@click.option("--compression", metavar="gzip|zstd")
@import_option
@trust_option
@help_option
def replay(
    folder: str, output: str, settings: tuple[str, ...], imports: tuple[str, ...], trust: bool, **flags: Any
) -> None:
    """Copy a dataset with other columns (pixels, simulator state, infos), from its seeds and actions alone."""
    started = time.monotonic()
    from rollpack.jobs.compose import flag_overrides, parse_setting
    from rollpack.jobs.progress import Progress
    from rollpack.jobs.rerecord import rerecording

    overrides = flag_overrides(flags, dict(map(parse_setting, settings)))
    with contextlib.redirect_stdout(sys.stderr):
        result = rerecording(user_path(folder), user_path(output), overrides, imports, trust).collect(Progress())
    out.print_summary(user_path(output), result.catalog, out.run_facts(result.runs, started))


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("-o", "--output", required=True, metavar="FILE.html")
@click.option("--clips/--no-clips", default=True, help="Replay the worst, median and best episodes. Default: yes.")
@import_option
@trust_option
@help_option
def report(folder: str, output: str, clips: bool, imports: tuple[str, ...], trust: bool) -> None:
    """Write a page about a dataset: returns, actions, observations, clips and warnings."""
    from rollpack.dataset.files import appearing_whole
    from rollpack.report.page import render_page

    target = user_path(output)
    require(target.suffix.lower() in (".html", ".htm"), f"A report is a web page, so {target} must end in .html")
    with contextlib.redirect_stdout(sys.stderr):
        page = render_page(_catalog(folder), imports, trust, clips)
    with appearing_whole(target) as temporary:
        temporary.write_text(page, "utf-8")
    click.echo(target)


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--episode", type=int, default=0, show_default=True, metavar="K", help="Its position in the dataset.")
@click.option("-o", "--output", required=True, metavar="FILE.mp4")
@click.option("--size", type=click.IntRange(16, 4096), default=VIDEO_SIZE, show_default=True, help="Of a MuJoCo video.")
@import_option
@trust_option
@help_option
def video(folder: str, episode: int, output: str, size: int, imports: tuple[str, ...], trust: bool) -> None:
    """Replay an episode in colour and at full resolution."""
    from rollpack.report.film import write_video

    with contextlib.redirect_stdout(sys.stderr):
        write_video(_catalog(folder), episode, user_path(output), size, imports, trust)
    click.echo(user_path(output))


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--to", "format_name", required=True, metavar="minari|d4rl|jat|rlds")
@click.option("-o", "--output", required=True, metavar="PATH")
@help_option
def export(folder: str, format_name: str, output: str) -> None:
    """Write a dataset or a suite in another format."""
    from rollpack import exports

    exports.export(user_path(folder), format_name.lower(), user_path(output).absolute())
    click.echo(user_path(output))


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("repository", metavar="OWNER/NAME")
@click.option("--public", is_flag=True, help="Default: private.")
@help_option
def push(folder: str, repository: str, public: bool) -> None:
    """Upload a dataset, a suite or an export to the Hugging Face Hub. The same command resumes."""
    from rollpack.exports.push import push as upload

    click.echo(upload(user_path(folder), repository, public))

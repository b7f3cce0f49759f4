"""rollpack collect-sf: the flags of Sample Factory's enjoy, translated into those of `collect`."""

import os
import shlex
from typing import Any

import click

from rollpack.api import user_path
from rollpack.cli.collect import collect
from rollpack.cli.derive import push, video
from rollpack.cli.options import help_option, import_option
from rollpack.errors import import_extra, require

_TRANSLATIONS = {
    "env": "--env",
    "max_num_frames": "--steps",
    "max_num_episodes": "--episodes",
    "load_checkpoint_kind": "--checkpoint",
    "policy_index": "--policy-index",
    "device": "--device",
    "seed": "--seed",
}


@click.command("collect-sf")
@click.option("--algo", default="APPO", help="Accepted; Sample Factory has no other.")
@click.option("--env", help="Default: the one that the policy was trained on.")
@click.option("--experiment", default="default_experiment", show_default=True)
@click.option("--train_dir", default="train_dir", show_default=True)
@click.option("--max_num_frames", metavar="N", help="Agent steps. The last episode is finished.")
@click.option("--max_num_episodes", metavar="N", help="Of two budgets, the first that is reached wins.")
@click.option("--eval_deterministic", type=bool, default=False, metavar="True|False")
@click.option("--load_checkpoint_kind", type=click.Choice(["latest", "best"]))
@click.option("--policy_index", type=int)
@click.option("--device", type=click.Choice(["cpu", "gpu", "cuda", "auto"]))
@click.option("--eval_env_frameskip", type=int, help="Must be that of training.")
@click.option("--no_render", is_flag=True, help="Accepted; nothing is ever shown.")
@click.option("--save_video", is_flag=True, help="Of episode 0, as replay.mp4 in the dataset.")
@click.option("--push_to_hub", is_flag=True, help="The dataset, to a private repository.")
@click.option("--hf_repository", metavar="OWNER/NAME")
@click.option("--seed", type=int)
@import_option
@click.option("-o", "--output", metavar="DIR", help="Default: datasets/EXPERIMENT.")
@help_option
@click.pass_context
def collect_sf(context: click.Context, /, **flags: Any) -> None:
    """Collect with the flags of Sample Factory's enjoy."""
    experiment = os.path.join(flags["train_dir"], flags["experiment"])
    output = flags["output"] or os.path.join("datasets", flags["experiment"])
    _refuse_what_would_fail_later(experiment, flags)

    arguments = [experiment, "-o", output]
    for theirs, ours in _TRANSLATIONS.items():
        if flags[theirs] is not None:
            arguments += [ours, "cuda" if (theirs, flags[theirs]) == ("device", "gpu") else str(flags[theirs])]
    arguments += ["--deterministic"] * flags["eval_deterministic"]
    arguments += [word for module in flags["imports"] for word in ("--import", module)]
    steps = [(collect, arguments)]
    if flags["save_video"]:
        steps.append((video, [output, "--episode", "0", "-o", os.path.join(output, "replay.mp4")]))
        steps[-1][1].extend(word for module in flags["imports"] for word in ("--import", module))
    if flags["push_to_hub"]:
        steps.append((push, [output, flags["hf_repository"]]))

    for command, words in steps:
        click.echo(f"Same as: {shlex.join(['rollpack', str(command.name), *words])}", err=True)
    for command, words in steps:
        with command.make_context(command.name, words, context) as inner:
            command.invoke(inner)


def _refuse_what_would_fail_later(experiment: str, flags: dict[str, Any]) -> None:
    require(flags["algo"].upper() == "APPO", f"Sample Factory's only algorithm is APPO, not {flags['algo']}")
    if flags["push_to_hub"]:
        from rollpack.exports.push import check_repository

        require(flags["hf_repository"], "--push_to_hub needs --hf_repository OWNER/NAME")
        check_repository(flags["hf_repository"])
    if flags["save_video"]:
        import_extra("imageio_ffmpeg", "video", "--save_video")
    if (skip := flags["eval_env_frameskip"]) is not None:
        from rollpack.documents import read_json
        from rollpack.policies.sample_factory.experiment import companions
        from rollpack.policies.stores import FolderStore

        store = FolderStore(user_path(experiment))
        [config] = companions(store.files(), "", store.name).values()
        trained = read_json(store.fetch(config)).get("env_frameskip", 1)
        require(
            skip == trained,
            f"The policy was trained with a frame skip of {trained}, not {skip}. Remove --eval_env_frameskip",
        )

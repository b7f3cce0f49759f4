"""The command `collect-sf`, which is `collect` with the flags of Sample Factory's enjoy."""

import difflib
import logging
import os
import shlex
import time
from collections.abc import Sequence
from typing import Any

import click

from rollpack.cli.collect import run_request
from rollpack.cli.derive import VIDEO_SIDE, make_video, upload
from rollpack.cli.options import help_option, import_option
from rollpack.common.paths import user_path
from rollpack.errors import InputError, import_extra, require

log = logging.getLogger(__name__)

# A flag that is this much like one that is honoured is taken for a slip of the finger.
_TYPO_SIMILARITY = 0.9
# With another value of one of these, enjoy would play other episodes.
_SETTINGS_OF_EPISODES = (
    "env_frameskip",
    "env_framestack",
    "nonlinearity",
    "obs_scale",
    "obs_subtract_mean",
    "continuous_tanh_scale",
)


@click.command("collect-sf", context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
@click.option("--algo", default="APPO", help="Accepted and ignored. Sample Factory has no other algorithm than APPO.")
@click.option("--env", help="The environment. Default: the one that the policy was trained on.")
@click.option("--experiment", default="default_experiment", show_default=True, help="The experiment's name.")
@click.option("--train_dir", default="train_dir", show_default=True, help="The folder that holds the experiment.")
@click.option("--max_num_frames", metavar="N", help="Collect whole episodes until they have N agent steps in all.")
@click.option("--max_num_episodes", metavar="N", help="Collect N episodes, or stop sooner at --max_num_frames.")
@click.option(
    "--eval_deterministic",
    type=bool,
    default=False,
    metavar="True|False",
    help="Take the likeliest action instead of sampling one.",
)
@click.option(
    "--load_checkpoint_kind", type=click.Choice(["latest", "best"]), help="Which checkpoint. Default: latest."
)
@click.option("--policy_index", type=int, help="Which policy, if training made several. Default: 0.")
@click.option(
    "--device", type=click.Choice(["cpu", "gpu", "cuda", "auto"]), help="Where the network runs. Default: cpu."
)
@click.option("--eval_env_frameskip", type=int, help="Accepted only if it is the frame skip used in training.")
@click.option("--no_render", is_flag=True, help="Accepted and ignored. rollpack never opens a window.")
@click.option("--save_video", is_flag=True, help="Save a video of episode 0, in the dataset's folder.")
@click.option("--video_name", default="replay", show_default=True, help="The name of that video. .mp4 is added.")
@click.option("--push_to_hub", is_flag=True, help="Upload the dataset to --hf_repository, which will be private.")
@click.option("--hf_repository", metavar="OWNER/NAME", help="The dataset repository on the Hugging Face Hub.")
@click.option("--seed", type=int, help="Another seed gives other episodes. Default: 0.")
@import_option
@click.option("-o", "--output", metavar="DIR", help="The folder to put the dataset in. Default: datasets/EXPERIMENT.")
@help_option
@click.pass_context
def collect_sf(context: click.Context, /, **given: Any) -> None:
    """Collect a dataset with the flags of Sample Factory's enjoy.

    It first prints the rollpack commands that would do the same.
    Any other flag of enjoy is named as ignored, or refused if it would change the episodes.
    """
    started = time.monotonic()
    from rollpack.recipes.request import overrides_of, read_request

    experiment = os.path.join(given["train_dir"], given["experiment"])
    output = given["output"] or os.path.join("datasets", given["experiment"])
    video_file = os.path.join(output, given["video_name"].removesuffix(".mp4") + ".mp4")
    _note_ignored_flags(context.args, honoured=[name for option in context.command.params for name in option.opts])
    pushes = given["push_to_hub"] and given["hf_repository"]
    _refuse_changed_settings(context.args, experiment, has_own_code=bool(given["imports"]))
    _refuse_what_would_fail_later(experiment, given)
    flags = {
        "env": given["env"],
        "steps": given["max_num_frames"],
        "episodes": given["max_num_episodes"],
        "checkpoint": given["load_checkpoint_kind"],
        "policy_index": given["policy_index"],
        "device": "cuda" if given["device"] == "gpu" else given["device"],
        "seed": given["seed"],
        "deterministic": given["eval_deterministic"] or None,
        "imports": given["imports"],
    }
    clips = _clips_actions(output)

    clipping = f"env.clip_actions={str(clips).lower()}"
    _say_same_as("collect", experiment, "-o", output, *_as_typed(**flags), "--set", clipping)
    if given["save_video"]:
        _say_same_as("video", output, "--episode", "0", "-o", video_file, *_as_typed(imports=given["imports"]))
    if pushes:
        _say_same_as("push", output, given["hf_repository"])

    overrides = overrides_of(settings={"env.clip_actions": clips}, **flags)
    run_request(read_request(experiment, overrides), user_path(output), started)
    if given["save_video"]:
        make_video(output, 0, video_file, VIDEO_SIDE, given["imports"], trust=False)
    if pushes:
        upload(output, given["hf_repository"], public=False)
    elif given["push_to_hub"]:
        log.warning("Nothing was pushed, because --push_to_hub needs --hf_repository OWNER/NAME.")


def _note_ignored_flags(words: Sequence[str], honoured: list[str]) -> None:
    """Warns of the flags that are not honoured, and refuses one that looks like a misspelling.

    enjoy also takes every flag of training, and a custom environment may add more, so no list of them is whole.
    """
    if words and not words[0].startswith("--"):
        raise InputError(f"Got unexpected extra argument ({words[0]}). See --help.")
    ignored = [word.partition("=")[0] for word in words if word.startswith("--")]
    for flag in ignored:
        meant = difflib.get_close_matches(
            flag.replace("-", "_"), [name.replace("-", "_") for name in honoured], 1, _TYPO_SIMILARITY
        )
        if meant:
            raise InputError(f"No such option {flag}. Did you mean --{meant[0].lstrip('_')}?")
    if ignored:
        log.warning("These flags are ignored: %s. The experiment's own settings are used.", ", ".join(ignored))


def _refuse_changed_settings(words: Sequence[str], experiment: str, has_own_code: bool) -> None:
    """Refuses a flag with which enjoy would play other episodes.

    In enjoy, a flag overrides the experiment's config. A custom environment or model may read any key of that.
    """
    for flag in f" {' '.join(words)}".split(" --")[1:]:
        key, *values = flag.replace("=", " ", 1).split() or [""]
        if has_own_code or key in _SETTINGS_OF_EPISODES:
            config = _config_of(experiment)
            require(
                key not in config or _is_typed_as(config[key], values),
                f"The policy was trained with {key} = {config.get(key)}, and rollpack uses the experiment's settings. "
                f"Remove --{key}, or change it in a copy of the experiment's config",
            )


def _is_typed_as(setting: Any, words: list[str]) -> bool:
    def plain(value: Any) -> float | str:
        try:
            return float(str(value))
        except ValueError:
            return str(value).lower()

    values = setting if isinstance(setting, list) else [setting]
    # A flag without a value turns its setting on.
    return list(map(plain, values)) == list(map(plain, words)) or (setting is True and not words)


def _clips_actions(output: str) -> bool:
    """Whether to clip actions. enjoy does not, but a folder that has been begun keeps what it has recorded."""
    from rollpack.jobs.folder import find_earlier_run

    earlier = find_earlier_run(user_path(output))
    return bool(earlier and earlier.recipe.env.clip_actions)


def _say_same_as(*words: str) -> None:
    click.echo(f"Same as: {shlex.join(['rollpack', *words])}", err=True)


def _as_typed(imports: Sequence[str], **flags: Any) -> list[str]:
    """The flags as a user would type them for `collect`. They are only shown, and never parsed again."""
    words = []
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None:
            words += [flag, str(value)]
    for module in imports:
        words += ["--import", module]
    return words


def _refuse_what_would_fail_later(experiment: str, given: dict[str, Any]) -> None:
    require(given["algo"].upper() == "APPO", f"Sample Factory's only algorithm is APPO, not {given['algo']}")
    if given["push_to_hub"] and given["hf_repository"]:
        from rollpack.formats.hub.push import check_repository

        check_repository(given["hf_repository"])
    if given["save_video"]:
        import_extra("imageio_ffmpeg", "video", "--save_video")
    frame_skip = given["eval_env_frameskip"]
    if frame_skip is not None:
        trained = _config_of(experiment).get("env_frameskip", 1)
        require(
            frame_skip == trained,
            f"The policy was trained with a frame skip of {trained}, not {frame_skip}. Remove --eval_env_frameskip",
        )


def _config_of(experiment: str) -> dict[str, Any]:
    from rollpack.common.documents import read_json
    from rollpack.policies.references import FolderLocation
    from rollpack.policies.sample_factory.format import SampleFactoryFormat

    location = FolderLocation(user_path(experiment))
    [config] = SampleFactoryFormat().companions(location.files(), "", b"", location.name).values()
    return read_json(location.fetch(config))

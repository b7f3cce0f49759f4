"""rollpack collect-sf: the flags of Sample Factory's enjoy, translated into those of `collect`."""

from typing import Any

import click

_ENJOY_DEFAULT_FRAMES = _ENJOY_DEFAULT_EPISODES = 10**9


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
@click.option("--save_video", is_flag=True)
@click.option("--push_to_hub", is_flag=True)
@click.option("--hf_repository", metavar="OWNER/NAME")
@click.option("--seed", type=int)
@click.option("--import", "imports", multiple=True, metavar="MODULE", help="Registers a custom environment or model.")
@click.option("-o", "--output", metavar="DIR", help="Default: datasets/EXPERIMENT.")
@click.help_option("-h", "--help")
@click.pass_context
def collect_sf(context: click.Context, /, **flags: Any) -> None:
    """Collect with the flags of Sample Factory's enjoy."""
    raise NotImplementedError

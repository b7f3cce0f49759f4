"""What datasets call the columns that say where and how their episodes end, in lower case."""

TERMINALS = ("is_terminal", "terminals", "terminal", "terminations", "termination", "terminated", "terminateds")
TIMEOUTS = (
    *("timeouts", "timeout", "time_outs", "time_out", "timelimit.truncated"),
    *("truncations", "truncation", "truncated", "truncateds", "is_truncated"),
)
DONES = ("dones", "done")
ENDS = ("episode_terminals", "episode_ends", "episode_end", "is_last", "dones_float")
STARTS = ("episode_starts", "episode_start", "is_first")
STEP_NUMBERS = ("timestep", "timesteps", "frame_index")
EPISODE_NUMBERS = ("episode", "episode_id", "episode_ids", "episode_index", "traj_id", "trajectory_id")

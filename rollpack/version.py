"""The version of rollpack, and the revision of its arithmetic."""

__version__ = "0.1.0"

# Raise this with any change that can move a bit of an episode, such as another order of summing. Each shard records it.
NUMERICS_REVISION = 1

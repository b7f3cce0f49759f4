"""The version of rollpack, and the revision of its arithmetic."""

__version__ = "0.2.0"

# Add one to this with any change that can alter a stored value, even another order of summing. Each shard records it.
NUMERICS_REVISION = 4

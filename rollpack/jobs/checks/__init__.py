"""Proves that episodes repeat: before the first shard, before a dataset grows, and after collecting."""

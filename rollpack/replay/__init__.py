"""Runs a dataset's stored actions through its environment again, without the policy."""

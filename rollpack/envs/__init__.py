"""Batched simulators with explicit, seeded resets. They know nothing of policies."""

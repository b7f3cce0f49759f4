"""The rollout loop, in rollout.py, and one module for each family of tasks. registry.py lists the families."""

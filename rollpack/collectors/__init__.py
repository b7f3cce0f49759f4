"""The rollout loop, and the families of tasks that supply its parts."""

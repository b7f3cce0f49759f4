"""Stable-Baselines3 agents, alone or in the RL Zoo layout."""

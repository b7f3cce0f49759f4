"""Simulators that run many copies of an environment side by side. They know nothing of policies."""

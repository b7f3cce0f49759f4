"""Trained policies: finding their files, loading them and choosing actions. They know nothing of simulators."""

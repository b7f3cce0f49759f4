"""Datasets: what they hold, how they are stored and how they are read. Imports neither torch nor a simulator."""

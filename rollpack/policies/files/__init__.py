"""Reads checkpoints and pickles without running any code that they name."""

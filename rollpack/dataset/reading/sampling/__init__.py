"""Streams of batches for training: transitions, windows and whole episodes."""

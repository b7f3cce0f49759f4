"""Atari games on the bare emulator."""

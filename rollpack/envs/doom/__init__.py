"""ViZDoom, as Sample Factory plays it."""

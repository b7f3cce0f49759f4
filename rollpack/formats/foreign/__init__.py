"""Turns episodes that rollpack did not collect into a dataset, whichever format they are read from."""

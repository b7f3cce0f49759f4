"""Fills a folder with a dataset: finds what is missing, and has workers or a cluster make it."""

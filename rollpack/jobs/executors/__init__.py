"""Runs a dataset on a cluster: one job for each part, over a folder that all of the nodes share."""

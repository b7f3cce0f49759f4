"""Clusters. Each runs one job for every part of a dataset, over a folder that all of its nodes share."""

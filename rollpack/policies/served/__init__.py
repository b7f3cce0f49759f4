"""Runs the networks of all workers in one process for each GPU. Only that process imports torch or opens the GPU."""

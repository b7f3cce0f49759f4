"""Arithmetic that gives the same bits on any processor. docs/reproducibility.md explains why it does.

Recipes hold digests that were made with this code, so no change to it may move a bit.
"""

"""Policies that are written in Python."""

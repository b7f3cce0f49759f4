"""Trained policies: finding their files, loading them and choosing actions. They know nothing of simulators.

`references.py` finds a policy's files, and `formats.py` says which format loads them. Each format has a folder, and
`python/` is for policies that are code. A policy's network is run by `runtime/`, or in a GPU's process by `served/`,
and `acting/` turns its outputs into actions.
"""

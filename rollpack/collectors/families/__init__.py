"""The families of tasks. Each holds all that is particular to it, and registry.py lists them."""

"""The storage format: writing, reading and sampling. Imports neither torch nor a simulator."""

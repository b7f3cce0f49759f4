"""The files of a dataset: writing and checking shards, and the manifest and index that list them."""

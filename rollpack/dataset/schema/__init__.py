"""What describes a dataset: its spaces, columns, provenance and digests. Nothing here touches a file."""

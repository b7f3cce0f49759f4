"""Sample Factory 2.x experiments."""

"""Datasets to and from the Hugging Face Hub."""

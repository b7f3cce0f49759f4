"""Other people's formats for datasets, and the Hugging Face Hub."""

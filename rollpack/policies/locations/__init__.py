"""Where a policy's files come from: a folder, rollpack itself or the Hugging Face Hub."""

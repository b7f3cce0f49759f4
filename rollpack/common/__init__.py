"""Small tools that several packages need. They know nothing of datasets, environments or policies."""

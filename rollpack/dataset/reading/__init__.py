"""A dataset as its users see it: episodes, views and samplers."""

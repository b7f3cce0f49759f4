"""Ways to look at a dataset: warnings, an HTML report and video."""

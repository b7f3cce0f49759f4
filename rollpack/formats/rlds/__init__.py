"""RLDS, through TensorFlow Datasets."""

"""The Parquet files of the JAT dataset."""

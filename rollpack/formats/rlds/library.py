"""TensorFlow Datasets, imported so that it is quiet and stays off the network."""

import logging
import os
from typing import Any

from rollpack.errors import import_extra


def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("absl").setLevel(logging.ERROR)
    return import_extra("tensorflow", "rlds", "RLDS")


def tensorflow_datasets() -> Any:
    tensorflow()
    library = import_extra("tensorflow_datasets", "rlds", "RLDS")
    # Some versions ask Google's servers whether they have a dataset of this name, and have no public switch for that.
    library.core.utils.gcs_utils._is_gcs_disabled = True
    return library

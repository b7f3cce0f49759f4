"""Where networks run."""

from typing import NamedTuple


class Device(NamedTuple):
    """A CPU or a GPU that a network runs on."""

    name: str  # torch knows it by this, as in "cuda:0".
    model: str  # A shard records this, as in "NVIDIA H100".
    server_address: str = ""  # A GPU's inference process listens here.


CPU = Device("cpu", "cpu")

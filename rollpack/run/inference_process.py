"""The only process that opens a GPU. It first answers its parent with the device or with why that cannot start."""

import socket
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import torch

from rollpack.collectors.trace import Trace
from rollpack.common.device import Device
from rollpack.errors import one_line
from rollpack.policies.runtime.on_torch import make_reproducible
from rollpack.policies.served.server import Server


def serve(connection: Connection, _trace: Trace) -> None:
    name = connection.recv()
    listener = socket.socket(fileno=recv_handle(connection))
    try:
        model = _open(torch.device(name))
    except Exception as error:
        connection.send(one_line(error))
        return
    connection.send(Device(name, model))
    Server(listener, connection).run()


def _open(device: torch.device) -> str:
    """Gives the device's model. A GPU can be listed and yet be unusable, which only running a kernel shows."""
    make_reproducible(tf32=False)
    if device.type == "cuda":
        # Pinned memory would otherwise open the first GPU too, which another process may have to itself.
        torch.cuda.set_device(device)
    (torch.ones(1, device=device) + 1).item()
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type

"""An inference process. It runs together the rows of all clients that are waiting for the same network."""

import os
import pickle
import selectors
import socket
import struct
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import numpy as np

from rollpack.common.user_modules import import_modules
from rollpack.dataset.schema.spaces import Arrays
from rollpack.errors import CollectionError, InputError, RollpackError, one_line
from rollpack.policies.acting.tiles import InTiles
from rollpack.policies.runtime.torch_network import make_reproducible
from rollpack.policies.served.messages import DONE, NetworkFacts, NetworkRequest, PolicyWanted, Slots

# This many networks that no client uses stay on the GPU, since a source's checks and workers come one after another.
_SPARE_NETWORKS = 4
_CREDENTIALS = struct.Struct("iII")  # These are the peer's process, user and group.


@dataclass(eq=False)
class _Loaded:
    network: InTiles
    facts: NetworkFacts
    tf32: bool


@dataclass(eq=False)
class _Client:
    connection: Connection
    loaded: _Loaded | None = None
    inputs: Arrays = field(default_factory=dict)  # These two lie in the shared memory.
    outputs: Arrays = field(default_factory=dict)
    rows: int = 0  # It is waiting for this many.


class Server:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._networks: dict[bytes, _Loaded] = {}  # They go by their pickled requests, the latest one last.
        self._tf32: bool | None = None

    def run(self) -> None:
        """It returns after a network has failed. CUDA may be unusable from then on, so a new process takes over."""
        while True:
            waiting: dict[_Loaded, list[_Client]] = defaultdict(list)
            for key, _ in self._selector.select():
                client = key.data
                if client is None:
                    self._accept()
                elif self._hear_from(client):
                    waiting[client.loaded].append(client)
            for loaded, clients in waiting.items():
                if not self._answer(loaded, clients):
                    return

    def _accept(self) -> None:
        peer, _ = self._listener.accept()
        with peer:
            credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            # The socket has no file whose permissions would keep other users out, and a client sends pickles.
            if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
                connection = Connection(peer.detach())
                self._selector.register(connection, selectors.EVENT_READ, _Client(connection))

    def _hear_from(self, client: _Client) -> bool:
        """Takes the client's next message, and says whether that asks for rows to be run."""
        try:
            if client.inputs:
                client.rows = int.from_bytes(client.connection.recv_bytes())
                return True
            if client.loaded:
                self._map_memory(client)
            else:
                self._introduce(client)
        except (EOFError, ConnectionError):
            self._selector.unregister(client.connection)
            client.connection.close()
        return False

    def _map_memory(self, client: _Client) -> None:
        slots: Slots = client.connection.recv()
        with open(recv_handle(client.connection), "r+b") as memory:
            client.inputs, client.outputs = slots.map(memory.fileno())

    def _introduce(self, client: _Client) -> None:
        pickled_request = client.connection.recv_bytes()
        loaded = self._networks.pop(pickled_request, None)
        if loaded is None:
            self._drop_spare_networks()
            client.connection.send(PolicyWanted())
            pickled_policy = client.connection.recv_bytes()
            try:
                loaded = self._load(pickle.loads(pickled_request), pickled_policy)
            except Exception as error:
                client.connection.send(error if isinstance(error, InputError) else _as_failure(error))
                return
        client.loaded = self._networks[pickled_request] = loaded
        client.connection.send(loaded.facts)

    def _load(self, request: NetworkRequest, pickled_policy: bytes) -> _Loaded:
        import_modules(request.imports)
        self._tf32 = None  # The policy, or a user's module, may change torch's settings.
        actor = pickle.loads(pickled_policy).actor(request.actor_request)
        network = actor.network
        facts = NetworkFacts(
            network.tile, network.fell_back, network.state_size, network.trial_outputs, actor.exploration, actor.options
        )
        return _Loaded(network, facts, request.actor_request.tf32)

    def _drop_spare_networks(self) -> None:
        in_use = {key.data.loaded for key in self._selector.get_map().values() if key.data}
        spare = [request for request, loaded in self._networks.items() if loaded not in in_use]
        for request in spare[:-_SPARE_NETWORKS]:
            del self._networks[request]

    def _answer(self, loaded: _Loaded, clients: list[_Client]) -> bool:
        """Says whether the network ran."""
        try:
            self._run_rows(loaded, clients)
            answer = DONE
        except Exception as error:
            answer = pickle.dumps(_as_failure(error))
        for client in clients:
            with suppress(ConnectionError):  # The next read notices that it has gone.
                client.connection.send_bytes(answer)
        return answer == DONE

    def _run_rows(self, loaded: _Loaded, clients: list[_Client]) -> None:
        if loaded.tf32 != self._tf32:  # It is a setting of the whole process.
            self._tf32 = loaded.tf32
            make_reproducible(loaded.tf32)
        inputs = {
            name: np.concatenate([client.inputs[name][: client.rows] for client in clients])
            for name in clients[0].inputs
        }
        outputs, start = loaded.network(inputs), 0
        for client in clients:
            for name, array in client.outputs.items():
                array[: client.rows] = outputs[name][start : start + client.rows]
            start += client.rows


def _as_failure(error: Exception) -> RollpackError:
    return CollectionError(one_line(error))

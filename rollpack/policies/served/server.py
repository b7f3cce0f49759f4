"""An inference process. It runs together the rows of all clients that are waiting for the same network."""

import os
import pickle
import selectors
import socket
import struct
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import numpy as np

from rollpack.common.deadline import START_UP_SECONDS
from rollpack.common.user_modules import import_modules
from rollpack.dataset.schema.spaces import Arrays
from rollpack.errors import CollectionError, InputError, RollpackError, one_line
from rollpack.policies.acting.tiles import BatchInvariantNetwork
from rollpack.policies.runtime.on_torch import make_reproducible
from rollpack.policies.served.messages import (
    DONE,
    Alive,
    NetworkFacts,
    NetworkRequest,
    PolicyWanted,
    ReplacementWanted,
    Slots,
)

# This many networks that no client uses stay on the GPU, since a source's checks and workers come one after another.
_SPARE_NETWORKS = 4
_HEARTBEAT_SECONDS = 0.5
_CREDENTIALS = struct.Struct("iII")  # These are the peer's process, user and group.


class _SuccessorNeededError(Exception):
    """Ends a process that cannot be trusted with any further network."""


@dataclass(eq=False)
class _LoadedNetwork:
    """A network that is on the device, with what its clients are told of it."""

    network: BatchInvariantNetwork
    facts: NetworkFacts
    tf32: bool


@dataclass(eq=False)
class _Client:
    """A connection from a worker, with its network and its shared memory."""

    connection: Connection
    loaded: _LoadedNetwork | None = None
    inputs: Arrays = field(default_factory=dict)  # These two lie in the shared memory.
    outputs: Arrays = field(default_factory=dict)
    rows: int = 0  # It is waiting for this many.


class Server:
    """The loop of an inference process, which loads networks and runs rows for its clients."""

    def __init__(self, listener: socket.socket, parent: Connection) -> None:
        self._listener = listener
        self._parent = parent
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._networks: dict[bytes, _LoadedNetwork] = {}  # They go by their pickled requests, the latest one last.
        self._tf32: bool | None = None
        self._policy_code: str | None = None  # The first client settles it.
        self._timeout_seconds = 0.0  # It is the longest that any client has allowed.
        self._next_heartbeat_at = 0.0

    def run(self) -> None:
        """Serves until a new process must take over, and its clients then turn to that one.

        That is so after a network has failed, since CUDA may be unusable from then on. It is also so before it would
        run a second policy that is written in Python, since the first may have changed anything in this process.
        """
        with suppress(_SuccessorNeededError):
            while True:
                self._serve_waiting_clients()
        self._parent.send(ReplacementWanted())

    def _serve_waiting_clients(self) -> None:
        if time.monotonic() >= self._next_heartbeat_at:
            self._show_life(self._timeout_seconds or START_UP_SECONDS)
        waiting: dict[_LoadedNetwork, list[_Client]] = defaultdict(list)
        for key, _ in self._selector.select(_HEARTBEAT_SECONDS):
            client = key.data
            if client is None:
                self._accept()
            elif self._hear_from(client):
                waiting[client.loaded].append(client)
        for loaded, clients in waiting.items():
            self._answer(loaded, clients)

    def _show_life(self, patience_seconds: float) -> None:
        # The next piece of work may begin two heartbeats from now, and is to have all of its time.
        self._parent.send(Alive(patience_seconds + 2 * _HEARTBEAT_SECONDS))
        self._next_heartbeat_at = time.monotonic() + _HEARTBEAT_SECONDS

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
        request: NetworkRequest = pickle.loads(pickled_request)
        if self._policy_code not in (None, request.terms.policy_code):
            raise _SuccessorNeededError
        self._policy_code = request.terms.policy_code
        self._timeout_seconds = max(self._timeout_seconds, request.terms.timeout_seconds)
        loaded = self._networks.pop(pickled_request, None)
        if loaded is None:
            self._drop_spare_networks()
            client.connection.send(PolicyWanted())
            pickled_policy = client.connection.recv_bytes()
            self._show_life(max(self._timeout_seconds, START_UP_SECONDS))
            try:
                loaded = self._load(request, pickled_policy)
            except Exception as error:
                with suppress(ConnectionError):
                    client.connection.send(error if isinstance(error, InputError) else _as_failure(error))
                raise _SuccessorNeededError from error
            self._show_life(self._timeout_seconds)
        client.loaded = self._networks[pickled_request] = loaded
        client.connection.send(loaded.facts)

    def _load(self, request: NetworkRequest, pickled_policy: bytes) -> _LoadedNetwork:
        import_modules(request.terms.imports)
        self._tf32 = None  # The policy, or a user's module, may change torch's settings.
        actor = pickle.loads(pickled_policy).actor(request.actor_request)
        network = actor.network
        facts = NetworkFacts(
            network.tile, network.fell_back, network.state_size, network.trial_outputs, actor.exploration, actor.options
        )
        return _LoadedNetwork(network, facts, request.actor_request.tf32)

    def _drop_spare_networks(self) -> None:
        in_use = {key.data.loaded for key in self._selector.get_map().values() if key.data}
        spare = [request for request, loaded in self._networks.items() if loaded not in in_use]
        for request in spare[:-_SPARE_NETWORKS]:
            del self._networks[request]

    def _answer(self, loaded: _LoadedNetwork, clients: list[_Client]) -> None:
        try:
            self._run_rows(loaded, clients)
            answer = DONE
        except Exception as error:
            answer = pickle.dumps(_as_failure(error))
        for client in clients:
            with suppress(ConnectionError):  # The next read notices that it has gone.
                client.connection.send_bytes(answer)
        if answer != DONE:
            raise _SuccessorNeededError

    def _run_rows(self, loaded: _LoadedNetwork, clients: list[_Client]) -> None:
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

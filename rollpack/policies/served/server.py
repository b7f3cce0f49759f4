"""An inference process. It fills each tile with the rows of all clients that are waiting for the same network."""

import os
import pickle
import selectors
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NamedTuple

from rollpack.common.deadline import START_UP_SECONDS
from rollpack.common.user_modules import import_modules
from rollpack.dataset.schema.spaces import Arrays
from rollpack.errors import CollectionError, InputError, RollpackError, one_line
from rollpack.policies.acting.tiles import BatchInvariantNetwork
from rollpack.policies.runtime.on_torch import HostBatch, make_reproducible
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
    device: str
    tile: HostBatch | None = None  # Rows are gathered here. Those of earlier calls stay, as padding.


@dataclass(eq=False)
class _Client:
    """A connection from a worker, with its network and its shared memory."""

    connection: Connection
    loaded: _LoadedNetwork | None = None
    inputs: Arrays = field(default_factory=dict)  # These two lie in the shared memory.
    outputs: Arrays = field(default_factory=dict)
    rows: int = 0  # It has asked for this many.
    finished_rows: int = 0


class _Share(NamedTuple):
    """The rows that a client has in a tile."""

    client: _Client
    own_rows: slice
    tile_rows: slice


class Server:
    """The loop of an inference process, which loads networks and runs rows for its clients."""

    def __init__(self, listener: socket.socket, parent: Connection) -> None:
        self._listener = listener
        self._parent = parent
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._networks: dict[bytes, _LoadedNetwork] = {}  # They go by their pickled requests, the latest one last.
        self._waiting: list[_Client] = []  # They are in the order in which they have asked.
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
        for key, _ in self._selector.select(0 if self._waiting else _HEARTBEAT_SECONDS):
            if key.data is None:
                self._accept()
            else:
                self._hear_from(key.data)
        # After each tile, its clients go back to their simulators, and newcomers can fill up the next.
        if self._waiting:
            self._serve_a_tile()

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

    def _hear_from(self, client: _Client) -> None:
        try:
            if client.inputs:
                client.rows, client.finished_rows = int.from_bytes(client.connection.recv_bytes()), 0
                self._waiting.append(client)
            elif client.loaded:
                self._map_memory(client)
            else:
                self._introduce(client)
        except (EOFError, ConnectionError):
            self._selector.unregister(client.connection)
            client.connection.close()
            if client in self._waiting:
                self._waiting.remove(client)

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
        return _LoadedNetwork(network, facts, request.actor_request.tf32, request.actor_request.device)

    def _drop_spare_networks(self) -> None:
        in_use = {key.data.loaded for key in self._selector.get_map().values() if key.data}
        spare = [request for request, loaded in self._networks.items() if loaded not in in_use]
        for request in spare[:-_SPARE_NETWORKS]:
            del self._networks[request]

    def _serve_a_tile(self) -> None:
        """Runs one tile of the network that has been waited for the longest."""
        loaded = self._waiting[0].loaded
        assert loaded is not None
        shares = _shares_of_a_tile([client for client in self._waiting if client.loaded is loaded], loaded.facts.tile)
        try:
            self._run_rows(loaded, shares)
        except Exception as error:
            for share in shares:
                self._answer(share.client, pickle.dumps(_as_failure(error)))
            raise _SuccessorNeededError from error
        for client, own_rows, _ in shares:
            client.finished_rows = own_rows.stop
            if client.finished_rows == client.rows:
                self._answer(client, DONE)

    def _answer(self, client: _Client, answer: bytes) -> None:
        self._waiting.remove(client)
        with suppress(ConnectionError):  # The next read notices that it has gone.
            client.connection.send_bytes(answer)

    def _run_rows(self, loaded: _LoadedNetwork, shares: list[_Share]) -> None:
        if loaded.tf32 != self._tf32:  # It is a setting of the whole process.
            self._tf32 = loaded.tf32
            make_reproducible(loaded.tf32)
        if loaded.tile is None:
            # It starts out full of a real row, so that padding is never an impossible observation.
            padding = {name: array[:1].repeat(loaded.facts.tile, 0) for name, array in shares[0].client.inputs.items()}
            loaded.tile = HostBatch(padding, loaded.device)
        for client, own_rows, tile_rows in shares:
            for name, array in client.inputs.items():
                loaded.tile[name][tile_rows] = array[own_rows]
        outputs = loaded.network(loaded.tile)
        for client, own_rows, tile_rows in shares:
            for name, array in client.outputs.items():
                array[own_rows] = outputs[name][tile_rows]


def _shares_of_a_tile(clients: list[_Client], tile: int) -> list[_Share]:
    """Fills a tile from the first clients. The last of them may have rows left over for the next."""
    shares, filled = [], 0
    for client in clients:
        start = client.finished_rows
        count = min(client.rows - start, tile - filled)
        shares.append(_Share(client, slice(start, start + count), slice(filled, filled + count)))
        filled += count
        if filled == tile:
            break
    return shares


def _as_failure(error: Exception) -> RollpackError:
    return CollectionError(one_line(error))

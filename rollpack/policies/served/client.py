"""A policy whose network runs in an inference process. Actions are still chosen here, from the network's outputs."""

import hashlib
import os
import pickle
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import send_handle
from typing import Any, TypeVar

import cloudpickle

from rollpack.dataset.schema.spaces import Arrays
from rollpack.errors import CollectionError, RollpackError
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.acting.tiles import BatchInvariantNetwork
from rollpack.policies.base import ActorRequest, Policy
from rollpack.policies.served.messages import (
    DONE,
    NetworkFacts,
    NetworkRequest,
    PolicyWanted,
    ServingTerms,
    Slots,
    forms_of,
)

# A process that dies this often on one request is taken to die of that request.
_ATTEMPTS = 4

Result = TypeVar("Result")


class ServedPolicy:
    """A policy whose network runs in an inference process. It is held as bytes, as unpickling may import torch."""

    training_env = None
    training_return = None

    def __init__(self, policy: Policy, terms: ServingTerms) -> None:
        self._pickled = cloudpickle.dumps(policy)
        self._sha256 = hashlib.sha256(self._pickled).hexdigest()
        self._terms = terms
        self._libraries = policy.libraries("cuda")

    def actor(self, request: ActorRequest) -> NetworkActor:
        wanted = NetworkRequest(self._terms, self._sha256, request.of_the_network_alone())
        network = ServedNetwork(request.server_address, wanted, self._pickled, request.lanes)
        return NetworkActor(network, replace(request, exploration=network.facts.exploration), *network.facts.options)

    def libraries(self, device: str) -> list[str]:
        return self._libraries


class ServedNetwork(BatchInvariantNetwork):
    """Sends rows to an inference process, and waits for their outputs.

    A network keeps nothing from call to call. So if the process dies, the same call is made to its successor.
    """

    def __init__(self, address: str, request: NetworkRequest, pickled_policy: bytes, lanes: int) -> None:
        self._address = address
        self._request = request
        self._pickled_policy = pickled_policy
        self._lanes = lanes
        self._connection: Connection | None = None
        self._inputs: Arrays = {}  # These two lie in the shared memory.
        self._outputs: Arrays = {}
        self.facts = facts = self._persistently(self._connect)
        self.tile, self.fell_back = facts.tile, facts.fell_back
        self.state_size, self.trial_outputs = facts.state_size, facts.trial_outputs
        # The tile is settled now, so a successor must not choose another.
        self._settled_request = request._replace(actor_request=replace(request.actor_request, tile=facts.tile))

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._persistently(self._run, inputs)

    def _persistently(self, action: Callable[..., Result], *arguments: Any) -> Result:
        for _ in range(_ATTEMPTS):
            try:
                return action(*arguments)
            except (EOFError, ConnectionError):
                self._connection = None
        device = self._request.actor_request.device
        raise CollectionError(f"the inference process of {device} died {_ATTEMPTS} times over the same rows")

    def _connect(self) -> NetworkFacts:
        self._connection = connection = Client(self._address, "AF_UNIX")
        self._inputs = {}
        connection.send(self._request)
        answer = connection.recv()
        if isinstance(answer, PolicyWanted):
            connection.send_bytes(self._pickled_policy)
            answer = connection.recv()
        if isinstance(answer, RollpackError):
            raise answer
        return answer

    def _run(self, inputs: Arrays) -> Arrays:
        if self._connection is None:
            self._request = self._settled_request
            self._connect()
        connection = self._connection
        assert connection is not None
        rows = len(next(iter(inputs.values())))
        if not self._inputs:
            self._share_memory(connection, Slots(self._lanes, forms_of(inputs), forms_of(self.trial_outputs)))
        for name, array in inputs.items():
            self._inputs[name][:rows] = array
        connection.send_bytes(rows.to_bytes(4))
        answer = connection.recv_bytes()
        if answer != DONE:
            raise pickle.loads(answer)
        return {name: array[:rows].copy() for name, array in self._outputs.items()}

    def _share_memory(self, connection: Connection, slots: Slots) -> None:
        with open(os.memfd_create("rollpack-rows"), "r+b") as memory:
            memory.truncate(slots.size)
            self._inputs, self._outputs = slots.map(memory.fileno())
            connection.send(slots)
            send_handle(connection, memory.fileno(), 0)

"""The loop of an inference process, which these tests turn by hand."""

import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import numpy as np
import pytest

from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.acting.network_actor import GPU_TILE, IMAGE_TILE, NetworkActor
from rollpack.policies.base import ActorRequest
from rollpack.policies.runtime.on_torch import TorchNetwork
from rollpack.policies.served import server as server_module
from rollpack.policies.served.client import ServedPolicy
from rollpack.policies.served.messages import DONE, ServingTerms
from rollpack.policies.served.server import Server

IMAGE, ACTIONS = Spec((1, 2, 2), np.dtype("u1")), Spec((2,), np.dtype("f4"))
calls = []  # Each call of a network leaves the number of its rows.


class Scaling:
    def __init__(self, factor=1):
        self.factor = factor

    def forward(self, inputs):
        calls.append(len(inputs["observations"]))
        return {"parameters": self.factor * inputs["observations"].flatten(1).float()}

    def actor(self, request):
        return NetworkActor(TorchNetwork(self.forward, 0, request.device), request)

    def libraries(self, device):
        return []


class Bench:
    def __init__(self, listener, parent):
        self.address, self.server = listener.getsockname(), Server(listener, parent)
        self.random = np.random.default_rng(0)

    def turn(self):
        self.server._serve_waiting_clients()

    def client(self, factor=1, tile=8):
        def connect():
            request = ActorRequest(IMAGE, ACTIONS, tile=tile, lanes=20, device="cpu:0", server_address=self.address)
            network = ServedPolicy(Scaling(factor), ServingTerms([], "", 60)).actor(request).network
            network({"observations": np.ones((1, *IMAGE.shape), np.uint8)})
            return network

        with ThreadPoolExecutor(1) as thread:
            connecting = thread.submit(connect)
            while not connecting.done():
                self.turn()
        calls.clear()
        return connecting.result()

    def ask(self, client, rows):
        """Sends rows without waiting for the answer."""
        observations = self.random.integers(100, size=(rows, *IMAGE.shape), dtype=np.uint8)
        client._inputs["observations"][:rows] = observations
        client._connection.send_bytes(rows.to_bytes(4))
        return observations.reshape(rows, -1)


def has_got(client, expected):
    if not client._connection.poll():
        return False
    assert client._connection.recv_bytes() == DONE
    np.testing.assert_array_equal(client._outputs["parameters"][: len(expected)], expected)
    return True


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(server_module, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(server_module, "make_reproducible", lambda _tf32: None)
    monkeypatch.setattr(Server, "_show_life", lambda *_: None)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0rollpack-test-{secrets.token_hex(8)}")
        listener.listen()
        yield Bench(listener, Pipe()[0])


def test_the_rows_of_all_clients_go_through_one_whole_tile_and_are_copied_once(bench, monkeypatch):
    clients = [bench.client(tile=None) for _ in range(5)]
    sent, start = [], TorchNetwork._start
    monkeypatch.setattr(TorchNetwork, "_start", lambda network, batch: sent.append(batch) or start(network, batch))
    asked = [bench.ask(client, rows) for client, rows in zip(clients, (16, 1, 20, 7, 16), strict=True)]
    bench.turn()
    assert all(map(has_got, clients, asked))
    [loaded] = bench.server._networks.values()
    assert calls == [GPU_TILE] and sent[0] is loaded.tile


def test_a_client_is_answered_after_its_own_tile_and_a_newcomer_fills_up_the_next(bench):
    first, second, newcomer = (bench.client() for _ in range(3))
    of_the_first, of_the_second = bench.ask(first, 11), bench.ask(second, 8)
    for _ in range(2):
        assert not has_got(first, of_the_first)
        bench.turn()
    assert has_got(first, of_the_first) and not has_got(second, of_the_second)
    of_the_newcomer = bench.ask(newcomer, 5)
    bench.turn()
    assert has_got(second, of_the_second) and has_got(newcomer, of_the_newcomer)
    assert calls == [8, 8, 8]


def test_networks_do_not_share_a_tile(bench):
    clients = [bench.client(factor) for factor in (1, 2, 1)]
    asked = [factor * bench.ask(client, 3) for client, factor in zip(clients, (1, 2, 1), strict=True)]
    bench.turn()
    bench.turn()
    assert all(map(has_got, clients, asked)) and len(calls) == 2


def test_a_client_may_die_while_it_waits(bench):
    dying, other = bench.client(), bench.client()
    bench.ask(dying, 20)
    bench.turn()
    dying._connection.close()
    asked = bench.ask(other, 8)
    bench.turn()
    assert has_got(other, asked)


@pytest.mark.parametrize(("device", "tile", "rows"), [("cpu", IMAGE_TILE, 1), ("cpu:0", GPU_TILE, GPU_TILE)])
def test_only_a_gpu_gets_the_large_tile_and_always_gets_it_whole(device, tile, rows):
    actor = Scaling().actor(ActorRequest(IMAGE, ACTIONS, device=device))
    actor.network({"observations": np.ones((1, *IMAGE.shape), np.uint8)})
    assert (actor.tile, calls[-1]) == (tile, rows)

"""The measuring machinery, on small shapes. No test here depends on how fast anything is."""

import time

import numpy as np
import pytest

from iron import IronWarning
from iron.bench import measured
from iron.bench.timing import race
from iron.bench.workloads import workloads
from iron.operators import OPERATORS

SMALL = (64, 256)
PEERS = [
    pytest.param(workload, id=f"{name}-{workload.case.label}")
    for name in OPERATORS
    for workload in workloads(name)
]


@pytest.fixture
def torch_peers(monkeypatch):
    """`torch.compile` would take minutes, so both ways run eagerly."""
    torch = pytest.importorskip("torch")
    from iron.bench import torch_peers

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    threads = torch.get_num_threads()
    yield torch_peers
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("error::iron.IronWarning")
@pytest.mark.parametrize("workload", PEERS)
@pytest.mark.first(2)
def test_every_installed_peer_does_the_same_job(workload, torch_peers):
    result = measured.measure(workload, SMALL, rounds=1)
    assert {peer.library for peer in result.peers} == workload.peers.keys() & measured.installed().keys()
    for peer in result.peers:
        assert peer.speedup == min(peer.ways.values()) / result.seconds


def test_a_peer_that_differs_or_fails_is_left_out(torch_peers, monkeypatch):
    def peer(job):
        right = job.op.reference(*job.inputs)
        one_wrong = right.copy()
        one_wrong[3, 5] *= 2
        return {"right": lambda: right, "wrong": lambda: one_wrong, "broken": lambda: 1 / 0}

    monkeypatch.setattr(torch_peers, "dequant_i32", peer)
    with pytest.warns(IronWarning) as caught:
        result = measured.measure(workloads("dequant_i32_bf16")[0], SMALL, rounds=1)
    assert list(result.peers[0].ways) == ["right"]
    assert [str(w.message).rpartition(": ")[2] for w in caught] == [
        "its result differs from ours",
        "division by zero",
    ]


def test_a_matmul_that_skips_a_group_is_not_the_same_job():
    job = workloads("weight_only_matmul")[0].job(SMALL)
    x, packed = job.inputs
    assert measured.same_job(job, job(), job.op.reference(x, packed))
    assert not measured.same_job(job, job(), job.op.reference(x * (np.arange(256) >= 32), packed))


def test_without_peers_ours_is_still_timed(monkeypatch):
    monkeypatch.setattr(measured, "installed", dict)
    result = measured.measure(workloads("unpack_int")[0], SMALL, rounds=1)
    assert (result.peers, result.bytes) == ([], 64 * 256 * 3 // 2)
    assert result.seconds > 0


def test_the_sides_take_turns():
    order = []

    def side(name):
        def call():
            order.append(name)
            end = time.thread_time() + 0.06
            while time.thread_time() < end:
                pass

        return call

    times = race({"a": side("a"), "b": side("b")}, rounds=2)
    assert "".join(order) == "aabbaabb"
    assert min(times.values()) > 0.05

"""What each rank takes of a machine that it shares."""

from types import SimpleNamespace

import pytest

from factree.runtime import host

pytest.importorskip("mpi4py")
from factree.backends.mpi import machines


def alike_ranks(size):
    return SimpleNamespace(size=size, rank=0, gather=lambda own: [own] * size)


@pytest.mark.parametrize(("quota", "on_two"), [(0.5, 1), (3.5, 2), (64, 6)])
def test_ranks_divide_the_cores_and_the_quota(monkeypatch, quota, on_two):
    monkeypatch.delenv("FACTREE_THREADS", raising=False)
    monkeypatch.setattr(host, "cores", lambda: set(range(12)))
    monkeypatch.setattr(host, "cpu_quota", lambda: quota)
    assert machines.threads_for(alike_ranks(2), None) == on_two
    assert machines.threads_for(alike_ranks(2), 7) == 7


@pytest.mark.parametrize(("ulimit", "each"), [(1000, 1000), (3000, 2000)])
def test_ranks_divide_the_machine_but_not_the_ulimit(monkeypatch, ulimit, each):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(host, "_installed_memory", lambda: 8000)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (ulimit, ulimit))
    assert machines.RankProcesses(alike_ranks(4)).memory_bytes() == each

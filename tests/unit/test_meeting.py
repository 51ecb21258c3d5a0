"""The choices that ranks without MPI make before they meet: the way, the network, the tree."""

import math
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rondel import RondelError
from rondel._bootstrap import choice, interfaces, launchers, mpi, own_store, srun, tcp, torch_store
from rondel._bootstrap.interfaces import Address
from rondel._bootstrap.store import given_secret
from rondel._settings import Settings

TORCH = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
TORCHRUN = TORCH | {"TORCHELASTIC_RUN_ID": "x"}
SERVICE = {"MASTER_PORT": "tcp://10.0.0.1:80"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "2"}
SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_STEP_NODELIST": "a"}
PMIX = SRUN | {"PMIX_RANK": "1"}
OURS = TORCH | {launchers.OWN_STORE: "1 a"}
MPI, MASTER, GROUP = None, torch_store.at_master, torch_store.of_live_group

WAYS = {
    "mpirun": (MPIRUN, None, True, MPI),
    "rondel run over mpirun": (MPIRUN | TORCH, None, True, MPI),
    "mpirun with no mpi4py, which says so": (MPIRUN | TORCH, None, False, MPI),
    "mpirun and a service called master": (MPIRUN | TORCH | SERVICE, None, True, MPI),
    "mpirun in a step": (MPIRUN | SRUN, None, True, MPI),
    "srun --mpi=pmix": (PMIX, None, True, MPI),
    "srun --mpi=pmix and torch's variables": (PMIX | TORCH, None, True, MPI),
    "srun --mpi=pmix with no library": (PMIX, None, False, srun.store),
    "srun": (SRUN, None, True, srun.store),
    "srun and a wish for MPI": (SRUN | {"RONDEL_TRANSPORT": " MPI"}, None, True, MPI),
    "srun and Intel's MPI": (SRUN | {"I_MPI_PMI_LIBRARY": "x"}, None, True, MPI),
    "srun and torch's variables": (SRUN | TORCH, None, True, MASTER),
    "srun and only an address": (SRUN | {"MASTER_ADDR": "a"}, None, True, srun.store),
    "srun torchrun": (PMIX | TORCHRUN, None, True, MASTER),
    "srun and more ranks by hand": (PMIX | TORCH | {"WORLD_SIZE": "8"}, None, True, MASTER),
    "torchrun": (TORCHRUN, None, True, MASTER),
    "by hand": (TORCH, None, False, MASTER),
    "rondel run": (OURS, None, True, own_store.of_rondel_run),
    "rondel run over srun": (OURS | PMIX, None, True, own_store.of_rondel_run),
    "rondel run torchrun": (OURS | TORCHRUN, None, True, MASTER),
    "mp.spawn": ({}, (1, 2), True, GROUP),
    "torchrun and a group": (TORCHRUN, (1, 2), True, GROUP),
    "mpirun and a group of the same ranks": (MPIRUN, (1, 2), True, MPI),
    "mpirun and mp.spawn": (MPIRUN, (1, 8), True, GROUP),
    "alone": ({}, None, True, None),
}


@pytest.mark.parametrize(("variables", "group", "has_mpi", "way"), WAYS.values(), ids=WAYS)
def test_the_innermost_launcher_counts(monkeypatch, variables, group, has_mpi, way):
    monkeypatch.setattr(launchers, "torchs_group", lambda: group)
    monkeypatch.setattr(mpi, "is_available", lambda: has_mpi)
    assert choice._store(variables) is way


def test_torchs_variables_may_be_untidy():
    untidy = {name: f" {value}\r\n" for name, value in TORCH.items()}
    assert launchers.torch_variables(untidy) == (1, 2, "a", "29500")


@pytest.mark.parametrize(
    ("name", "text"),
    [("RANK", "2"), ("RANK", "-1"), ("MASTER_PORT", "0"), ("MASTER_PORT", "tcp://a:1")],
)
def test_a_bad_variable_is_quoted(name, text):
    with pytest.raises(RondelError, match=f"{name} is '{text}', but must be a number from"):
        torch_store.at_master(TORCH | {name: text})


@pytest.mark.parametrize("text", ["0", "17", "two", "-1", "٣"])
def test_a_bad_number_of_flows_is_quoted(text):
    with pytest.raises(RondelError, match=f"RONDEL_TCP_FLOWS is '{text}'.* 1 to 16"):
        Settings.read({"RONDEL_TCP_FLOWS": text})


@pytest.mark.parametrize("is_its_child", [True, False])
def test_a_torchrun_of_one_rank_never_joins_the_outer_launchers_ranks(monkeypatch, is_its_child):
    monkeypatch.setattr(launchers, "_parent_lacks", lambda _: is_its_child)
    nested = SRUN | TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}
    if is_its_child:
        assert launchers.is_alone_under_torchrun(nested)
    else:
        with pytest.raises(RondelError, match="torchrun started 1 rank, but srun started 2"):
            launchers.is_alone_under_torchrun(nested)


class Meddled:
    """A stranger who reads all of torch's store changes the values that `change` picks."""

    def __init__(self, store, change):
        self._store, self._change = store, change

    def __getattr__(self, name):
        return getattr(self._store, name)

    def get(self, key):
        return self._change(self._store.get(key))


def confer_beside_a_stranger(victim, change):
    import torch.distributed as dist

    shared = dist.HashStore()
    stores = [torch_store.TorchStore(shared, rank, 2, b"the job's key") for rank in (0, 1)]
    stores[victim]._store = Meddled(stores[victim]._store, change)
    with ThreadPoolExecutor() as ranks:
        return [ranks.submit(store.confer, "honest", list) for store in stores]


def test_a_strangers_request_in_torchs_store_is_ignored():
    def add_a_copy(value):
        return value.replace(b"honest", b"forged") + b"\xff{" + value

    assert [reply.result() for reply in confer_beside_a_stranger(0, add_a_copy)] == ["honest"] * 2


def test_a_strangers_reply_in_torchs_store_is_refused():
    replies = confer_beside_a_stranger(1, lambda value: value.replace(b"honest", b"forged"))
    with pytest.raises(RondelError, match="lacks the job's RONDEL_SECRET"):
        replies[1].result()


def test_a_short_secret_is_refused_and_not_shown():
    with pytest.raises(RondelError, match="has 7 characters") as caught:
        given_secret({"RONDEL_SECRET": "hunter2"})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("size", [*range(1, 40), 64, 1000])
def test_the_tree_holds_each_rank_once_and_in_order(size):
    def walk(rank):
        below = tcp.children(rank, size)
        assert all(tcp.parent(child) == rank for child in below)
        assert len(below) + bool(rank) <= math.ceil(math.log2(size))
        return [rank, *(other for child in below for other in walk(child))]

    assert walk(0) == list(range(size))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("b,a", "b"), ("gpu[07-09,12],cpu1", "gpu07"), ("r[2,1]n[3-4]-ib\n", "r2n3-ib")],
)
def test_the_first_node(nodes, first):
    assert srun.first_node(nodes) == first


def test_ranks_that_make_the_users_secret_at_once_get_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as ranks:
        (secret,) = set(ranks.map(lambda _: srun.users_secret(), range(16)))
    (path,) = (tmp_path / ".rondel").iterdir()
    assert len(secret) == 64 and stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_bytes(b" " + secret + b"\r\n")
    assert srun.users_secret() == secret
    path.chmod(0o644)
    with pytest.raises(RondelError, match="open to other users"):
        srun.users_secret()
    monkeypatch.setenv("HOME", os.devnull)
    with pytest.raises(RondelError, match="export RONDEL_SECRET="):
        srun.users_secret()


def ethernet(host, name="eth0", net=0, speed=1000):
    return Address(name, f"10.{net}.0.{host}", f"10.{net}.0.0/16", speed)


DOCKER = Address("docker0", "172.17.0.1", "172.17.0.0/16", 10000)
LOOPBACKS = [interfaces.LOOPBACK, Address("lo", "::1", "::1/128")]
NETWORKS = {
    "among bridges and loopback": (
        lambda n: [*LOOPBACKS, Address("lo", f"10.9.0.{n}", "10.9.0.0/16"), DOCKER, ethernet(n)],
        ["10.0.0.1", "10.0.0.2"],
    ),
    "the faster": (lambda n: [ethernet(n), ethernet(n, "ib0", 5, 10**5)], ["10.5.0.1", "10.5.0.2"]),
    "other names": (lambda n: [DOCKER, ethernet(n, f"enp{n}")], ["10.0.0.1", "10.0.0.2"]),
    "routed": (lambda n: [DOCKER, ethernet(7, net=n)], ["10.1.0.7", "10.2.0.7"]),
    "nothing alike": (lambda n: [DOCKER, ethernet(7, f"e{n}", n)], ["10.1.0.7", "10.2.0.7"]),
    "IPv6 alone": (
        lambda n: [*LOOPBACKS, DOCKER, Address("eth0", f"fd00::{n}", "fd00::/64")],
        ["fd00::1", "fd00::2"],
    ),
    "the user's first": (
        lambda n: [ethernet(n), ethernet(n, "ib0", 5, 10**5)._replace(choice=1)],
        ["10.0.0.1", "10.0.0.2"],
    ),
}


@pytest.mark.parametrize(("addresses", "best"), NETWORKS.values(), ids=NETWORKS)
def test_the_likeliest_network_comes_first(addresses, best):
    assert [address.ip for address in interfaces.networks([addresses(1), addresses(2)])[0]] == best


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(
        st.lists(
            st.builds(ethernet, st.integers(1, 3), st.sampled_from("ab"), st.integers(0, 2)),
            min_size=1,
        ),
        min_size=2,
        max_size=4,
    )
)
def test_every_network_has_one_of_each_hosts_addresses(hosts):
    networks = interfaces.networks(hosts)
    assert networks and len(set(map(tuple, networks))) == len(networks)
    assert all(a in host for network in networks for a, host in zip(network, hosts, strict=True))


@pytest.mark.parametrize("text", ["lo", " nothing , lo\r\n", "127.0.0.0/8"])
def test_an_interface_is_chosen_by_name_or_subnet(text):
    assert {a.interface for a in interfaces.own({"RONDEL_NETWORK_INTERFACE": text})} == {"lo"}
    assert {a.interface for a in interfaces.own({"HOROVOD_GLOO_IFACE": text})} == {"lo"}


@pytest.mark.parametrize(("text", "words"), [("nil0", r"are: .*lo \(127"), ("10/x", "or subnets")])
def test_an_interface_that_is_not_there_is_refused(text, words):
    with pytest.raises(RondelError, match=words):
        interfaces.own({"RONDEL_NETWORK_INTERFACE": text})

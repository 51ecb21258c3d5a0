"""The parts of `rondel.ray` and `rondel.spark` that need neither library."""

import importlib
import os
import pickle
import subprocess
import sys

import pytest

import rondel
from rondel._bootstrap import launchers
from rondel._run import child, failures, seat, seating

VENUE = seating.Venue(20001, 20002, ["10.0.0.1", "10.1.0.1"])


def site(host, *gpus, kernel="k"):
    return seating.Site(host, kernel, f"{host}.net", gpus)


def column(seats, name):
    return [seats.variables(rank, VENUE).get(name) for rank in range(len(seats.order))]


def test_the_ranks_of_a_host_are_consecutive():
    seats = seating.Seating([site(host) for host in "babcab"])
    assert seats.order == [0, 2, 5, 1, 4, 3]
    assert seats.peers() == ["a.net", "c.net"] and seats.name(3) == "rank 3 on a"
    expected = {
        "RANK": "012345",
        "LOCAL_RANK": "012010",
        "LOCAL_WORLD_SIZE": "333221",
        "GROUP_RANK": "000112",
        "HOROVOD_CROSS_RANK": "000112",
        "HOROVOD_CROSS_SIZE": "321323",
        "HOROVOD_HOSTNAME": "bbbaac",
    }
    assert {name: "".join(column(seats, name)) for name in expected} == expected
    assert set(column(seats, launchers.OWN_STORE)) == {"20002 10.0.0.1 10.1.0.1"}
    assert set(column(seats, "CUDA_VISIBLE_DEVICES")) == {None}


def test_machines_with_one_name_are_two_hosts():
    seats = seating.Seating([site("a"), site("a", kernel="other"), site("a")])
    assert seats.order == [0, 2, 1] and column(seats, "LOCAL_RANK") == ["0", "1", "0"]


@pytest.mark.parametrize(
    ("sites", "visible"),
    [
        ([site("a", "5"), site("b", "0"), site("a", "2")], ["5,2", "5,2", "0"]),
        ([site("a", "0", "1"), site("a", "2", "3")], ["0,2,1,3"] * 2),
        ([site("a", "1"), site("a", "1")], ["1"] * 2),
        ([site("a", gpu) for gpu in "0001"], ["0,1", "1,0", "0,1", "0,1"]),
        ([site("a", gpu) for gpu in "00112"], ["0,1,2", "2,0,1", "2,0,1", "1,2,0", "1,2,0"]),
    ],
)
def test_a_rank_sees_its_hosts_gpus_with_its_own_at_its_local_rank(sites, visible):
    assert column(seating.Seating(sites), "CUDA_VISIBLE_DEVICES") == visible


@pytest.mark.parametrize(
    ("addresses", "visible", "gpus"),
    [(["1"], "", ["1"]), (["1"], "4,6", ["6"]), (["6"], "4,6", ["6"]), ([], "4,6", [])],
)
def test_sparks_gpus_count_from_those_that_its_executor_sees(addresses, visible, gpus):
    assert seating.gpus_at(addresses, visible) == gpus


def test_only_the_callers_settings_are_passed_on():
    settings = {"RONDEL_TIMEOUT": "5", "HOROVOD_FUSION_THRESHOLD": "1", "NCCL_DEBUG": "INFO"}
    others = {"HOROVOD_RANK": "0", "RONDEL_SECRET": "s", "_RONDEL_TOKEN": "t", "HOME": "/"}
    assert seating.passed_on(settings | others) == settings


def test_a_user_cannot_move_a_rank():
    assert seating.chosen({"A": 1, "MASTER_PORT": 5}, "env") == {"A": "1", "MASTER_PORT": "5"}
    with pytest.raises(ValueError, match="env cannot set HOROVOD_LOCAL_RANK"):
        seating.chosen({"HOROVOD_LOCAL_RANK": 0}, "env")


def test_a_rank_forgets_the_launcher_that_has_started_the_cluster():
    outer = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "PMIX_RANK": "3", "RANK": "3"}
    outer |= {"_RONDEL_ADDRESS": "1 2 3 4", "RONDEL_SECRET": "old", "MASTER_PORT": "1"}
    terms = seat.Terms([], {"MINE": "1"}, {"RONDEL_WAIT": "backward"}, as_horovod=True)
    place = seating.Seating([site("a")]).variables(0, VENUE)
    found = seat.environment_of(terms, place, outer | {"KEPT": "1"}, cpus=4)
    assert not launchers.has_peers(found) and "_RONDEL_ADDRESS" not in found
    names = "MINE", "KEPT", "OMP_NUM_THREADS", "MASTER_PORT", "RONDEL_WAIT", "RONDEL_CONVENTIONS"
    assert [found[name] for name in names] == ["1", "1", "4", "20001", "backward", "horovod"]
    assert found["PYTHONPATH"].endswith("alias") and len(found["RONDEL_SECRET"]) == 64


def test_each_job_has_its_own_key_which_no_repr_shows():
    first, second = (seat.Terms([], {"TOKEN": "hidden"}) for _ in range(2))
    assert first.key != second.key
    assert repr(first) == repr(second) and "hidden" not in repr(first)


def test_a_verdict_blames_a_loss_first_and_a_missed_peer_last():
    verdict = failures.Verdict()
    verdict.raise_any()
    verdict.on_error("rank 0", failures.describe(rondel.PeerError("rank 1 is gone")))
    assert not verdict.is_due
    verdict.on_error("rank 1", failures.describe(KeyError("shard")))
    with pytest.raises(KeyError, match="shard") as caught:
        verdict.raise_any()
    assert "rank 1 raised this" in str(caught.value.__cause__)
    verdict.on_loss("rank 2 is lost")
    assert verdict.is_due
    with pytest.raises(rondel.RondelError, match="rank 2 is lost"):
        verdict.raise_any()


def test_an_answer_counts_only_once_it_is_whole():
    data, received = pickle.dumps(b"result"), bytearray()
    for byte in len(data).to_bytes(8, "big") + data:
        assert child.take_answer(received) is None
        received.append(byte)
    assert child.take_answer(received) == b"result" and not received


def test_a_rank_whose_task_has_ended_does_not_start():
    reader, writer = os.pipe()
    os.close(reader)
    command = child.command(sys.executable, writer)
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writer]) as rank:
        os.close(writer)
        assert rank.wait(30) == 1


@pytest.mark.parametrize(("parent", "status"), [(os.getpid, 0), (os.getppid, 1)])
def test_a_process_that_has_another_parent_ends_before_its_program(parent, status):
    expected = parent()
    process = subprocess.run(["true"], preexec_fn=lambda: child.end_with(expected), check=False)
    assert process.returncode == status


@pytest.mark.parametrize(("extra", "library"), [("ray", "ray"), ("spark", "pyspark")])
def test_a_missing_library_names_the_extra(extra, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"rondel.{extra}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"rondel.{extra}")

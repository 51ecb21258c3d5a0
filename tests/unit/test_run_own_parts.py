"""The parts of Rondel's own launcher, and the choice between that and mpirun. No job runs here."""

import os
import shlex
import socket
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rondel
from rondel._reporting.messages import Message
from rondel.launch import hosts, meeting, network, plan
from rondel.launch.config import LaunchConfig
from rondel.launch.own import daemon, protocol, routes


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """`installed(version)` is an environment whose mpirun, if there is one, prints that."""

    def install(version="mpirun (Open MPI) 5.0.1", *, has_mpi4py=True):
        if not has_mpi4py:
            monkeypatch.setitem(sys.modules, "mpi4py", None)
        if version:
            (tmp_path / "mpirun").write_text(f"#!/bin/sh\necho '{version}'")
            (tmp_path / "mpirun").chmod(0o755)
        return {"PATH": str(tmp_path), "MPI4PY_LIBMPI": "libmpi.so.40"}

    return install


def test_mpi_is_used_where_there_is_one_unless_gloo_is_asked_for(installed):
    variables = installed()
    assert plan.uses_mpi(LaunchConfig(), variables)
    assert not plan.uses_mpi(LaunchConfig(controller="gloo"), variables | {"RONDEL_MPIRUN": "x"})


@pytest.mark.parametrize(
    ("lack", "cause"),
    [
        ({"version": ""}, "there is no mpirun"),
        ({"has_mpi4py": False}, "mpi4py is not installed"),
        ({"version": "Intel(R) MPI Library"}, "is not the launcher of Open MPI"),
    ],
)
def test_without_mpi_only_a_job_that_asks_for_it_fails(lack, cause, installed, capsys):
    variables = installed(**lack)
    assert not plan.uses_mpi(LaunchConfig(mpi_args=["--bind-to", "none"]), variables)
    assert ("runs without MPI" in capsys.readouterr().err) == ("is not the" in cause)
    for config, more, name in [
        (LaunchConfig(controller="mpi"), {}, "--mpi"),
        (LaunchConfig(mpi_args=["-x", "A"]), {}, "--mpi-args"),
        (LaunchConfig(), {"RONDEL_TRANSPORT": " MPI"}, "RONDEL_TRANSPORT=mpi"),
        (LaunchConfig(), {"RONDEL_MPIRUN": "mpirun"}, "RONDEL_MPIRUN"),
    ]:
        with pytest.raises(rondel.RondelError, match=f"^{name}.*({cause}|not a program)"):
            plan.uses_mpi(config, variables | more)


def test_gloo_cannot_go_with_mpis_transport():
    with pytest.raises(ValueError, match="cannot go with RONDEL_TRANSPORT=mpi"):
        plan.uses_mpi(LaunchConfig(controller="gloo"), {"RONDEL_TRANSPORT": "mpi"})


def test_ssh_gets_its_options_as_words_and_the_daemon_as_a_quoted_line(monkeypatch, tmp_path):
    (key := tmp_path / "my key").touch()
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "executable", "/a $(b)/python")
    placement = hosts.parse_list("me@far:2,localhost:1")
    config = LaunchConfig(["x"], 3, placement, controller="gloo", ssh_port=2222)
    planned = plan.make(config._replace(ssh_identity_file=str(key)))
    setup, _ = routes.decode(planned.arguments[4:])
    far, here = routes.plan(setup, ["me@far", socket.gethostname()], {})
    assert far.command[0] == "ssh" and far.command[-4:-1] == ["-p2222", f"-i{key}", "me@far"]
    assert "-T" in far.command and shlex.split(far.command[-1]) == ["exec", *here.command]
    assert (far.is_local, here.is_local, here.command[0]) == (False, True, "/a $(b)/python")
    assert "mpirun" not in planned.advice and "firewall" not in planned.advice


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(max_size=protocol.MOST_BYTES), max_size=4), st.integers(1, 2000))
def test_messages_survive_tearing_and_a_login_scripts_words(chunks, step):
    lines = [protocol.encode("stdout", chunk, hosts.MAX_RANKS) for chunk in chunks]
    stream = b"Hello\nno newline" + b"".join(lines) + protocol.encode("exited", b"137")[:-3]
    decoder = protocol.Decoder()
    pieces = [*(stream[i : i + step] for i in range(0, len(stream), step)), b""]
    found = [item for piece in pieces for item in decoder.feed(piece)]
    expected = [Message(hosts.MAX_RANKS, "stdout", chunk) for chunk in chunks]
    assert found == [b"Hello\n", b"no newline\n", *expected]


def test_srun_never_has_to_tear_a_line():
    assert len(protocol.encode("stdout", bytes(protocol.MOST_BYTES), hosts.MAX_RANKS)) < 1024


def test_a_daemon_gives_up_on_a_front_that_is_cut_off(monkeypatch):
    monkeypatch.setattr(protocol, "PING_SECONDS", 0.01)
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb", 0) as front:
        front.write(protocol.encode("ping"))
        assert [message.kind for message in daemon._requests(reader)] == ["ping"]


OWN = [
    ("lo", "127.0.0.1"),
    ("lo", "::1"),
    ("lo", "10.9.9.9"),
    ("docker0", "172.17.0.1"),
    ("usb0", "169.254.3.1"),
    ("eth0", "fd00::5"),
    ("eth0", "10.0.0.5"),
    ("ib0", "10.1.0.5"),
]


@pytest.mark.parametrize(
    ("wanted", "likely", "expected"),
    [
        ([], [], "10.0.0.5 10.1.0.5 fd00::5 10.9.9.9 172.17.0.1"),
        ([], ["127.0.0.1", "10.1.0.5"], "10.1.0.5 10.0.0.5 fd00::5 10.9.9.9 172.17.0.1"),
        (["eth0"], ["10.1.0.5"], "10.0.0.5 fd00::5"),
        (["fd00::/64", "eth9"], [], "fd00::5"),
    ],
)
def test_the_likeliest_address_comes_first(wanted, likely, expected):
    assert meeting.by_likelihood(OWN, wanted, likely) == expected.split()


def test_a_job_on_one_host_meets_on_loopback():
    assert meeting.own_addresses([], "eth9", {}) == ["127.0.0.1"]
    assert ("lo", "127.0.0.1") in network.interfaces()


def test_a_reserved_port_serves_its_own_job_and_no_other():
    with meeting.reserve_port() as holder:
        port = holder.getsockname()[1]
        assert meeting.hold(port) is None and not meeting.was_used(str(port))
        address = "127.0.0.1", port
        with socket.create_server(address) as server, socket.create_connection(address):
            server.accept()[0].close()
        assert meeting.was_used(str(port))

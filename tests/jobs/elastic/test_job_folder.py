"""The supervisor removes a default folder from other hosts, but never a commit that is needed."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from rondel._elastic.supervisor.host_probe import HostProber
from rondel._elastic.supervisor.job_folder import JobFolder
from rondel._elastic.supervisor.options import ElasticOptions
from rondel._elastic.supervisor.pool import HostPool
from rondel.launch.config import LaunchConfig


@pytest.mark.parametrize("has_succeeded", [False, True])
def test_a_commit_that_was_never_reported_is_kept_after_a_failure(
    has_succeeded, tmp_path, monkeypatch, capsys
):
    """The other host is `localhost`, with a temporary folder of its own."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = JobFolder(ElasticOptions(min_np=1), HostPool(1, None))
    folder.hosts.add("localhost")
    with tempfile.TemporaryDirectory(dir="/tmp") as remote:  # MPI's sockets need a short path.
        commit = Path(remote, Path(folder.path).name, "commits/state-1/commit-1")
        commit.parent.mkdir(parents=True)
        commit.touch()
        prober = HostProber(LaunchConfig(variables={"TMPDIR": remote}), 30)
        with contextlib.closing(prober):
            folder.leave(prober, None, has_succeeded=has_succeeded)
        assert commit.exists() != has_succeeded
    said = capsys.readouterr().err
    assert ("To resume" in said) != has_succeeded and "cannot be reached" not in said

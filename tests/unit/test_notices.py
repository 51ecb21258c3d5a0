import sys
from types import SimpleNamespace

from rondel._reporting import notices


def test_a_notice_and_the_end_of_its_line_are_one_write(monkeypatch):
    writes = []
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=writes.append))
    notices.show("Rondel: the disk is full.")
    assert list(filter(None, writes)) == ["Rondel: the disk is full.\n"]

"""Parsers get rubbish, and must give a value or a clear error. Hostfiles have test_hostfile.py."""

import argparse
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rondel
from rondel import _core
from rondel._settings import Settings
from rondel.cli import parser

QUICK = settings(max_examples=300, derandomize=True, deadline=None, database=None)
TEXT = st.text(max_size=30) | st.text("0123456789.-+eEkKmMgGiBsh _\t\r²٣", max_size=25)
VARIABLES = [
    *(
        f"RONDEL_{n}"
        for n in ["ALGORITHM", "TRANSPORT", "WAIT", "TIMELINE", "STALL_WARNING", "TIMEOUT"]
    ),
    *(f"HOROVOD_{n}" for n in ["FUSION_THRESHOLD", "LOG_LEVEL", "STALL_CHECK_TIME_SECONDS"]),
]


@QUICK
@given(st.sampled_from(VARIABLES), TEXT)
def test_a_setting_is_read_or_quoted(name, text):
    try:
        read = Settings.read({name: text})
    except rondel.RondelError as error:
        assert name in str(error)
    else:
        assert min(read.stall_warning, read.timeout, read.bucket_bytes or 1) > 0
        assert read == Settings.read({name: f" {text}\r\n"})


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1.5s", 1.5), (" 10 M\r", 600), ("2h", 7200), ("0", math.inf), ("Off", math.inf)],
)
def test_times(text, seconds):
    assert Settings.read({"RONDEL_TIMEOUT": text}).timeout == seconds
    assert Settings.read({"HOROVOD_STALL_CHECK_TIME_SECONDS": text}).stall_warning == seconds


@QUICK
@given(TEXT)
def test_a_size_is_read_or_quoted(text):
    try:
        size = parser.size_in_bytes(text)
    except argparse.ArgumentTypeError as error:
        assert repr(text) in str(error)
    else:
        assert isinstance(size, int) and size > 0


@pytest.mark.parametrize("is_report", [True, False], ids=["report", "letter"])
def test_a_damaged_control_message_is_refused_or_harmless(is_report):
    whole, draw, refused = _core.sample_control_message(is_report), random.Random(0), 0
    assert b'allgather "loss"' in _core.read_control_message(is_report, whole, 2)
    for length in range(len(whole)):
        with pytest.raises(rondel.RondelError, match="damaged"):
            _core.read_control_message(is_report, whole[:length], 2)
    for _ in range(20_000):
        message = bytearray(whole)
        for _ in range(draw.randrange(1, 5)):
            message[draw.randrange(len(message))] = draw.choice(
                [0, 1, 127, 255, draw.randrange(256)]
            )
        try:
            assert len(_core.read_control_message(is_report, bytes(message), 2)) < 10 * len(whole)
        except rondel.RondelError:
            refused += 1
    assert 0 < refused < 20_000

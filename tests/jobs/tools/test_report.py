"""`rondel report`, on traces whose figures are known, and on a job with a planted straggler."""

import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from rondel._timeline.chrome_trace import Span, TraceFile
from rondel._timeline.marks import Mark
from rondel.cli import main
from rondel.report import TraceError, analyse, events, read
from rondel.report.advice import advice, headline
from rondel.report.page import page
from rondel.report.terminal import summary

MS = 1_000_000


class Job:
    """Writes a trace as a job does. Times are in milliseconds."""

    def __init__(self, folder, ranks=1, host="node", hosts=None, **options):
        self.path, self.ranks = folder / "trace.json", ranks
        self.file = TraceFile(str(self.path), hosts or [host] * ranks, mark_cycles=True, **options)
        self.sequences = Counter()

    def call(self, name, made, agreed, finished, blocked=None, *, step=0, group=0, **more):
        """`made` and `blocked` are one time for all ranks, or a time by rank."""
        self.sequences[group] += 1
        made = made if isinstance(made, dict) else dict.fromkeys(range(self.ranks), made)
        for rank, at in made.items():
            since = blocked.get(rank) if isinstance(blocked, dict) else blocked
            times = [round(time * MS) + 1000 for time in (at, at, agreed, finished)]
            awaited = 0 if since is None else round(since * MS) + 1000
            sequence, joined = self.sequences[group], rank in more.get("joined", ())
            size = more["sizes"][rank] if "sizes" in more else more.get("size", 10**6)
            what = more.get("kind", "allreduce"), name, sequence, "float32", [1], size, step - 1
            span = Span(
                *what, "train.py:7", joined, group, sequence, *times, awaited, more.get("label")
            )
            self.file.add(rank, [span], self.file._start)

    def mark(self, rank, start, end, optimizer=None):
        times = (round(time * MS) + 1000 for time in (start, end))
        self.file.add_marks(rank, [Mark(*times, optimizer)], self.file._start)

    def own(self, role, *times, optimizer=1, bucket=-1, part=0, **more):
        """An optimizer's call. Its name says nothing, and differs every time."""
        name = f"call {self.sequences.total()}"
        self.call(name, *times, label=(role, optimizer, bucket, part), **more)

    def bucket(self, number, step, *times, **more):
        self.own("gradients", *times, bucket=number, step=step, **more)

    def train(self, steps, late=lambda step: {}, **more):
        """Steps of 100 ms, whose one bucket is made at 60 ms, or later by what `late` says."""
        for step in range(1, steps + 1):
            ranks, zero = more.get("members", range(self.ranks)), 100 * step
            delays = late(step)
            made = {rank: zero + 60 + delays.get(rank, 0) for rank in ranks}
            self.bucket(1, step, made, max(made.values()), zero + 100, made, **more)
        return self

    def close(self):
        self.file.close()
        return self.path

    def report(self):
        return analyse(read(self.close()))


def ms(*times):
    return pytest.approx([time / 1000 for time in times])


def overlapped(job, step):
    """Backward ends at 70. The first bucket is hidden, and the second for 10 of its 15 ms."""
    zero = 100 * step
    job.bucket(1, step, zero + 30, zero + 32, zero + 42)
    job.bucket(2, step, zero + 55, zero + 60, zero + 75, zero + 70, size=3 * 10**6)
    job.bucket(3, step, zero + 70, zero + 95, zero + 100, zero + 75, size=100)


def test_a_step_is_split_into_its_parts_and_buckets_have_bandwidths(tmp_path):
    job = Job(tmp_path, 2)
    for step in 1, 2, 3:
        overlapped(job, step)
    report = job.report()
    assert [step.number for step in report.steps] == [2, 3]
    for parts in report.mean, *(step.parts for step in report.steps), *report.ranks.values():
        assert [*parts, parts.exposed, parts.whole] == ms(0, 70, 20, 10, 20, 30, 100)
    buckets = sorted(report.buckets, key=lambda each: each.series.bucket)
    assert [each.bandwidth for each in buckets] == [pytest.approx(1e8), pytest.approx(2e8), None]
    assert [each.hidden for each in buckets] == pytest.approx([1, 2 / 3, 0])
    assert [each.blocked for each in buckets] == ms(0, 10, 50)
    assert [each.repeats for each in buckets] == [2, 2, 2]
    assert [lane.backward_end - lane.start for lane in report.lanes.values()] == ms(70, 70)


@pytest.mark.parametrize(
    ("hosts", "size", "is_tuned", "helps"),
    [
        ("ab", 4 * 10**6, False, True),
        ("ab", 4 * 10**6, True, False),
        ("ab", 50 * 10**6, False, False),
        ("aa", 4 * 10**6, False, False),
    ],
    ids=["slow_links", "tuned", "assumed_links", "one_host"],
)
def test_tuning_is_advised_where_it_would_help(tmp_path, hosts, size, is_tuned, helps):
    report = Job(tmp_path, 2, hosts=hosts, is_tuned=is_tuned).train(5, size=size).report()
    assert any("rondel tune" in text for text in advice(report)) == helps


def test_steps_that_the_trace_starts_or_ends_in_are_left_out(tmp_path):
    job = Job(tmp_path, 2)
    job.bucket(3, 41, 4170, 4195, 4200, 4175)
    overlapped(job, 42)
    overlapped(job, 43)
    job.bucket(1, 44, 4430, 4432, 4442)
    report = job.report()
    assert [step.number for step in report.steps] == [42, 43]
    assert list(report.mean) == ms(0, 70, 20, 10, 20)
    assert report.left_out == 2 / 8


def test_a_sharded_step_ends_with_its_weights(tmp_path):
    job = Job(tmp_path, 2)
    job.own("weights", 80, 80, 100, 80)
    for step, zero in (5, 100), (6, 200), (7, 300):
        job.bucket(1, step, zero + 50, zero + 50, zero + 60, zero + 50)
        job.own("step", zero + 61, zero + 63, zero + 63, zero + 61)
        if step < 7:
            job.own("weights", zero + 80, zero + 80, zero + 100, zero + 80)
    report = job.report()
    assert [(step.number, list(step.parts)) for step in report.steps] == [(6, ms(0, 68, 2, 30, 0))]
    assert "shard=True" in advice(report)[0]


def test_the_parts_of_a_reduction_count_as_one(tmp_path):
    job = Job(tmp_path, 2)
    for step, zero in (1, 0), (2, 100), (3, 200):
        job.bucket(1, step, zero + 20, zero + 20, zero + 30)
        job.bucket(2, step, zero + 60, zero + 60, zero + 70, zero + 60)
        job.bucket(1, 0, zero + 60, zero + 70, zero + 100, zero + 70, part=1, size=3 * 10**6)
        job.own("checksums", zero + 101, zero + 101, zero + 102)
    report = job.report()
    assert (report.reductions, report.mean.whole) == (1, pytest.approx(0.1))
    first = next(each for each in report.buckets if each.series.bucket == 1)
    assert (first.repeats, first.bytes, first.hidden) == (2, 4 * 10**6, 0.25)
    assert [first.seconds, first.blocked] == ms(40, 60)
    assert re.search(r'allreduce "checksums of optimizer 1" +2 ', summary(report))


def test_a_users_call_is_no_bucket_whatever_its_name(tmp_path):
    job = Job(tmp_path, 2)
    job.call("gradients of optimizer 1, bucket 1", 0, 0, 10)
    job.call("noname.3", 10, 10, 20)
    report = job.report()
    assert not report.buckets and '"noname.3"' in summary(report)


def test_averaged_weights_are_not_taken_for_sharding(tmp_path):
    job = Job(tmp_path, 2)
    for zero in 0, 100, 200:
        job.own("weights", zero + 50, zero + 50, zero + 100, zero + 50)
    [text] = advice(job.report())
    assert "over 3 calls" in text and "shard" not in text


def test_a_timeline_of_version_1_gives_its_report():
    """Commit 04a3ebc wrote the trace with write_timeline.py, and reported these times for it.

    That commit also took the int8 optimizer's allgather for a second reduction.
    """
    report = analyse(read(Path(__file__).parents[2] / "fixtures" / "timeline_1.json"))
    assert report.hosts == {0: "vm", 1: "vm"}
    assert [step.number for step in report.steps] == [2, 3, 4]
    assert list(report.mean) == ms(0, 44.019, 18.706, 3.855167, 1.774333)
    assert (report.optimizers, report.reductions) == ([(0, 2)], 1)
    buckets = [(x.series.optimizer, x.series.bucket, x.repeats, x.bytes) for x in report.buckets]
    assert buckets == [(1, 1, 3, 65_536), (2, 1, 3, 16_512 + 4)]
    text = page(report, "trace.json")
    for title in "weights of optimizer 1", "checksums of optimizer 2", "loss", "write_timeline.py:":
        assert title in text


def test_a_timeline_of_version_2_gives_its_report():
    """Commit df3cf8c wrote the trace with write_timeline.py, and reported these times for it."""
    report = analyse(read(Path(__file__).parents[2] / "fixtures" / "timeline_2.json"))
    assert [step.number for step in report.steps] == [2, 3, 4]
    assert list(report.mean) == ms(0, 7.4933333, 7.3001667, 1.0803333, 0.7931667)
    assert (report.optimizers, report.reductions) == ([(0, 2)], 1)
    assert "any data loading counts as compute" in summary(report)


def test_loading_is_neither_compute_nor_blocked_time(tmp_path):
    job = Job(tmp_path)
    for step, zero in (1, 100), (2, 200), (3, 300):
        overlapped(job, step)
        job.mark(0, zero, zero + 35)
        job.mark(0, zero + 1, zero + 2)  # A loader within the loader's data set.
        job.call("indices", zero + 5, zero + 10, zero + 10, zero + 5)
    report = job.report()
    assert [*report.mean, report.mean.whole] == ms(30, 35, 25, 10, 20, 100)
    assert "waits for its data for 30 ms a step, or 30% of its time" in advice(report)[0]


@pytest.mark.parametrize(("every", "is_known"), [(2, True), (3, False), (20, False)])
def test_loading_is_known_only_if_half_the_steps_have_marks(tmp_path, every, is_known):
    job = Job(tmp_path, 2).train(41, lambda step: {1: 30})
    for zero in range(200, 4200, 100 * every):
        job.mark(0, zero, zero + 1)
    report = job.report()
    assert report.blame.stragglers == [1]
    assert report.knows_loading == (report.mean.loading > 0) == is_known
    assert ("compute on rank 1" in headline(report)) == is_known
    assert ("any data loading counts as compute" in summary(report)) != is_known


def test_each_straggler_has_its_own_cause(tmp_path):
    job = Job(tmp_path, 8).train(41, lambda step: {1: 29, 2: 29} | {1 + step % 2: 30})
    for zero in range(100, 4200, 100):
        for rank in range(8):
            job.mark(rank, zero, zero + (32 if rank == 1 else 2))
    report = job.report()
    assert "data loading on rank 1." in headline(report)
    assert "compute on rank 2." in headline(report)
    loads, computes = sorted(text for text in advice(report) if text.startswith("Waiting for"))
    assert "Data loading takes up to 30 ms longer" in loads and "num_workers" in loads
    assert "Compute takes up to 29.5 ms longer" in computes and "loading" not in computes


def test_plain_optimizers_set_the_steps_of_calls_in_torchs_groups(tmp_path):
    job = Job(tmp_path, 3)
    job.call("making", {0: 0, 1: 0}, 1, 1, 0, kind="barrier", group=1 << 32, size=0)
    for zero in range(0, 400, 100):
        job.call(None, zero + 50, zero + 50, zero + 90, zero + 50, group=(1 << 52) - 1)
        pair, sizes = {0: zero + 10, 2: zero + 10}, {0: 0, 2: 2048}
        job.call(None, pair, zero + 10, zero + 11, kind="scatter", group=1 << 48, sizes=sizes)
        job.call("new", {0: zero, 1: zero}, zero + 1, zero + 1, kind="barrier", group=1 << 32)
        for rank in range(3):
            job.mark(rank, zero + 95, zero + 95, optimizer=2)
            job.mark(rank, zero + 99, zero + 99, optimizer=1)
    report = job.report()
    assert [step.number for step in report.steps] == [2, 3, 4]
    assert [report.mean.transfer, report.mean.whole] == ms(40, 100)
    assert report.torch_groups == {1: [0, 1, 2], 2: [0, 2]}
    assert "bucket_cap_mb" in advice(report)[0]
    text = summary(report)
    assert re.search(r"scatter at train.py:7 \(group 2\) +3 +2.0 KiB", text)
    assert 'barrier "new"' in text and not re.search("[0-9]{10}", text)


def test_two_optimizers_share_a_step_and_needless_reductions_are_named(tmp_path):
    job = Job(tmp_path, 2)
    for step, zero in (1, 0), (2, 100), (3, 200):
        job.bucket(1, step + 7, zero + 20, zero + 20, zero + 30, zero + 20)
        for at in zero + 60, zero + 95:
            job.bucket(1, step, at, at, at + 5, at, optimizer=2)
    report = job.report()
    assert (report.optimizers, len(report.steps), len(report.buckets)) == ([(0, 2)], 2, 2)
    assert list(report.mean) == ms(0, 80, 0, 20, 0)
    assert report.lanes[0].backward_end - report.lanes[0].start == pytest.approx(0.095)
    assert "reduced 2 times a step" in " ".join(advice(report))


def test_optimizers_of_two_process_sets_may_have_one_number(tmp_path):
    job = Job(tmp_path, 2)
    for step, zero in (1, 0), (2, 100), (3, 200):
        job.bucket(1, step, zero + 20, zero + 20, zero + 30, zero + 20)
        job.bucket(1, step + 5, zero + 95, zero + 95, zero + 100, zero + 95, group=1)
    report = job.report()
    assert (report.optimizers, report.reductions) == ([(1, 1)], 1)
    assert list(report.mean) == ms(0, 85, 0, 15, 0)


def test_blocking_may_begin_before_the_call_or_after_its_end(tmp_path):
    job = Job(tmp_path)
    job.call("early", 12, 15, 20, 10)
    job.call("late", 30, 30, 40, 40.002)
    report = job.report()
    assert list(report.mean) == ms(0, 20, 5, 5, 10)
    assert "no ranks to compare" in " ".join(summary(report).split())


@pytest.mark.parametrize("seed", range(15))
def test_the_parts_add_up_to_the_step_and_match_a_count_of_moments(tmp_path, seed):
    draw, job = random.Random(seed), Job(tmp_path)
    blocked, moving, ends = set(), set(), [0]
    for step in range(1, 7):
        for number in range(1, 5):
            finished = draw.randrange(100 * step, 100 * step + 100)
            made, agreed = sorted(finished - draw.randrange(60) for _ in range(2))
            since = draw.choice([None, finished - draw.randrange(-2, 70)])
            if number == 4:
                job.call(None, made, agreed, finished, since, group=1)
            else:
                job.bucket(number, step, made, agreed, finished, since)
                ends[step:] = [max([finished, *ends[step:]])]
            blocked.update(range(finished if since is None else since, finished))
            moving.update(range(agreed, finished))
    steps = job.report().steps
    assert len(steps) == 5
    for number, parts in steps:
        moments = set(range(ends[number - 1], ends[number]))
        sets = moments - blocked, blocked - moving, blocked & moving, moving - blocked
        assert [*parts, parts.whole] == ms(0, *(len(moments & x) for x in (*sets, moments)))


@pytest.mark.parametrize("ranks, slow", [(2, [1]), (3, [0]), (16, [4, 5])])
def test_stragglers_are_named(tmp_path, ranks, slow):
    def late(step):
        return dict.fromkeys(slow, 29) | {slow[step % len(slow)]: 30}

    report = Job(tmp_path, ranks).train(21, late).report()
    assert sorted(report.blame.stragglers) == slow
    assert report.blame.last[slow[0]] == 1 / len(slow)
    if len(slow) == 1:
        assert report.blame.caused[slow[0]] == pytest.approx(20 * 0.030)
        assert f"rank {slow[0]}, on node, costs each of the others 30 ms a step" in summary(report)


@pytest.mark.parametrize("ranks, steps", [(2, 4), (2, 60), (3, 10), (8, 40), (64, 10)])
def test_no_rank_is_blamed_for_noise(tmp_path, ranks, steps):
    draw = random.Random(ranks)
    job = Job(tmp_path, ranks).train(steps, lambda _: {r: 30 * draw.random() for r in range(ranks)})
    assert job.report().blame.stragglers == []


def test_no_rank_is_blamed_for_a_trifle_a_tie_or_one_pause(tmp_path):
    assert not Job(tmp_path, 3).train(30, lambda _: {1: 0.5}).report().blame.stragglers
    assert not any(Job(tmp_path, 3).train(30).report().blame.last.values())
    report = Job(tmp_path, 3).train(5, lambda step: {2: 39 * (step == 3)}).report()
    assert not report.blame.stragglers
    assert "The longest wait was 39 ms" in " ".join(advice(report))


def test_ranks_are_compared_within_their_process_set(tmp_path):
    job = Job(tmp_path, 5).train(12, members=[0, 1], group=1)
    report = job.train(12, lambda _: {2: 10, 3: 30}, members=[2, 3], group=2).report()
    assert (report.blame.stragglers, report.absent) == ([3], [4])
    assert [report.ranks[rank].waiting for rank in range(4)] == ms(0, 0, 20, 0)
    assert "optimizer 1, bucket 1 (set 2)" in summary(report)


def test_a_rank_that_has_joined_is_not_late(tmp_path):
    report = Job(tmp_path, 3).train(12, lambda _: {2: 30}, joined=[2]).report()
    assert (report.blame.stragglers, list(report.ranks)) == ([], [0, 1])


def test_without_steps_the_calls_and_the_straggler_are_still_reported(tmp_path):
    job = Job(tmp_path, 2)
    for zero in range(0, 100, 10):
        made = {0: zero + 8, 1: zero}
        job.call(None, made, zero + 8, zero + 10, made)
    report = job.report()
    assert (report.steps, report.blame.stragglers) == ([], [0])
    assert list(report.ranks[1]) == ms(0, 0, 80, 20, 0)
    assert re.search(r"allreduce at train.py:7 +10 ", summary(report))
    for text in summary(report), page(report, "trace.json"):
        assert "no whole optimizer step" in text and "times of queueing" in text


def test_a_file_that_breaks_off_is_read_up_to_there(tmp_path):
    path = Job(tmp_path, 2).train(5).close()
    whole = path.read_bytes()
    for cut in range(3, 900, 29):
        path.write_bytes(whole[:-cut])
        report = analyse(read(path))
        assert report.is_cut_short and report.mean.whole == pytest.approx(0.1)


def test_the_same_json_reads_the_same_however_it_is_spelled(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_CHUNK", 500)
    path = Job(tmp_path, 2).train(9).close()
    text, expected = path.read_text(), analyse(read(path))
    others = (json.dumps(json.loads(text), indent=indent) for indent in (None, 2))
    for spelling in "\ufeff" + text, text.replace("\n", "\r\n"), *others:
        path.write_bytes(spelling.encode())
        assert analyse(read(path)) == expected


def test_a_large_job_has_a_short_report(tmp_path):
    job = Job(tmp_path, 64).train(12, lambda _: {37: 30})
    for step in range(13, 501):  # the others' tracing has stopped, which keeps this test quick
        job.bucket(1, step, {0: 100 * step}, 100 * step, 100 * step + 100)
        job.call(f"loss {step}", {0: 100 * step}, 100 * step, 100 * step + 1)
    report = job.report()
    assert len(report.steps) == 499
    assert len(summary(report).splitlines()) < 70
    assert len(page(report, "trace.json")) < 600_000


def test_names_stay_text(tmp_path, capsys):
    name = "<script>$\\x{$\x1b[2J\n\u202e\ud800"
    job = Job(tmp_path, 2, host=name)
    for step in range(1, 10):
        job.call(name, 100 * step + 1, 100 * step + 2, 100 * step + 50, 100 * step + 1)
    assert main(["report", str(job.train(9, lambda _: {1: 30}).close())]) == 0
    printed, html = capsys.readouterr().out, (tmp_path / "trace.html").read_text()
    assert r"<script>$\x{$\x1b[2J\n\u202e\ud800" in printed
    assert printed.replace("\n", "").isprintable()
    assert "<script" not in html and "&lt;script&gt;" in html
    assert re.findall(r'(?:src|href)="([^,]*)', html) == ["data:image/svg+xml;base64"] * 4


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(["report", *map(str, words)])
    assert stop.value.code == 2
    [line] = capsys.readouterr().err.splitlines()
    return line


CALL = '[{"name": "a.b", "pid": %s, "tid": 0, "ts": %s, "dur": 1, "args": {"process_set": 0, '
CALL += '"sequence": 1}}, {"name": "NEGOTIATE_A", "pid": %s, "tid": 0, "ts": 1, "dur": 0}]'
BAD = [
    (None, "No such file"),
    ("", "it is empty"),
    ("loss 0.3\n", "not a JSON list"),
    ("[1, 2]", "not a JSON list"),
    ("[rank 0] started", "not valid JSON, at line 1"),
    ("[\n{},\n{oops},\n{}\n]", "not valid JSON, at line 3"),
    (b"\x1f\x8b\x08", "compressed"),
    ('{"traceEvents": []}', "not a timeline that Rondel wrote"),
    ('[{"ph": "X", "name": "NEGOTIATE_ALLREDUCE", "args": 3}]', "not a timeline that Rondel wrote"),
    ('[{"name": "process_name", "pid": 0, "args": {"name": "rank 0 on a"}}]', "no finished calls"),
    ("[" * 200_000, "nested too deeply"),
    (CALL % (0, '"soon"', 0), "event 1 is not as Rondel writes it"),
    (CALL % (0, "1.5", 0), "not as Rondel writes it"),
    (CALL % (0, "NaN", 0), "not valid JSON"),
    ('[{"args": {"timeline_version": 4}}]', "a newer version of Rondel"),
    ('[{"name": "' + "a" * (2 << 20), "not a timeline that Rondel wrote"),
    (CALL % (-1, 1, -1), "out of range"),
]


@pytest.mark.parametrize("content, message", BAD, ids=[message for _, message in BAD])
def test_bad_input_gets_one_line(tmp_path, capsys, content, message):
    path = tmp_path / "bad\n.json"
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert message in refusal(capsys, path)
    assert not list(tmp_path.glob("*.html"))


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    path = Job(tmp_path).close()
    os.truncate(path, events.MOST_BYTES + 1)  # sparse
    with pytest.raises(TraceError, match="over the limit of 4 GiB"):
        read(path)
    path.unlink()


def test_the_page_never_overwrites_the_trace(tmp_path, capsys):
    job = Job(tmp_path)
    job.call("loss", 0, 1, 2)
    path = job.close()
    before = path.read_bytes()
    (tmp_path / "trace.html").symlink_to(path)
    os.link(path, tmp_path / "linked")
    for flags in [], ["-o", path], ["-o", tmp_path / "linked"]:
        assert "would overwrite the trace" in refusal(capsys, path, *flags)
    assert "cannot write the page" in refusal(capsys, path, "-o", tmp_path / "missing" / "a.html")
    assert main(["report", str(tmp_path / "trace.html")]) == 0
    assert (tmp_path / "trace.html.html").exists() and path.read_bytes() == before


def test_neither_help_nor_the_analysis_imports_what_is_slow():
    source = """
import contextlib, sys, rondel.cli, rondel.report
with contextlib.suppress(SystemExit):
    rondel.cli.main(["--help"])
assert not {"matplotlib", "jinja2", "tabulate", "torch", "mpi4py"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", source], check=True, capture_output=True)


def test_a_planted_straggler_is_found_in_a_real_job(program, tmp_path, capsys):
    source = """
    import time
    import torch
    import rondel.torch as hvd

    hvd.init()
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.01), bucket_bytes=1 << 18, shard=True
    )
    for step in range(9):
        time.sleep(0.1 * (hvd.rank() == 1))
        optimizer.zero_grad()
        loss = model(torch.ones(8, 256)).sum()
        loss.backward()
        optimizer.step()
        hvd.allreduce(loss.detach(), name="loss")
    """
    job = program(source, ranks=3, env={"RONDEL_TIMELINE": "trace.json"})
    assert job.status == 0, job.output
    report = analyse(read(tmp_path / "trace.json"))
    assert [step.number for step in report.steps] == list(range(2, 10))
    assert report.blame.stragglers == [1]
    assert report.ranks[1].compute > 0.1 and report.ranks[0].waiting > 0.05
    assert {each.repeats for each in report.buckets if each.bandwidth} == {8}
    assert main(["report", str(tmp_path / "trace.json"), "-o", str(tmp_path / "page.html")]) == 0
    for text in capsys.readouterr().out, (tmp_path / "page.html").read_text():
        assert "The others wait for rank 1." in " ".join(text.split())


def test_slow_data_is_told_from_slow_compute_in_real_jobs(program, tmp_path, capsys):
    source = """
    import threading, time
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader
    import rondel.torch as hvd

    class Data(torch.utils.data.Dataset):
        def __init__(self, pause):
            self.pause = pause

        def __len__(self):
            return 15

        def __getitem__(self, _):
            time.sleep(self.pause)
            return torch.ones(64)

    class Twice(torch.optim.SGD):
        def step(self):
            super().step()

    def methods():
        return DataLoader.__iter__, type(iter(DataLoader([]))).__next__

    def train(name, model, optimizer, loading, compute):
        batches, before = iter(DataLoader(Data(loading * hvd.rank()))), methods()
        hvd.start_timeline(name)
        beside = threading.Thread(target=list, args=[DataLoader(Data(0.05))])
        beside.start()
        for batch in batches:
            time.sleep(compute * hvd.rank())
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
            if dist.is_initialized():
                one, two = torch.ones(2), [torch.ones(2), torch.ones(2)]
                dist.reduce(one, 0)
                dist.gather(one, None if hvd.rank() else two)
                dist.scatter(one, None if hvd.rank() else two)
                dist.barrier()
        beside.join()
        hvd.stop_timeline()
        assert methods() == before

    model = torch.nn.Linear(64, 64)
    optimizer = hvd.distribute(model, torch.optim.SGD(model.parameters(), lr=0.01))
    train("compute.json", model, optimizer, 0, 0.08)
    hvd.init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    train("loading.json", model, Twice(model.parameters(), lr=0.01), 0.08, 0)
    """
    job = program(source, ranks=2)
    assert job.status == 0, job.output
    for name, cause in ("compute", "compute"), ("loading", "data loading"):
        report = analyse(read(tmp_path / f"{name}.json"))
        assert len(report.steps) == 14 and report.blame.stragglers == [1]
        assert getattr(report.ranks[1], name) >= 0.08 > 4 * report.ranks[0].loading
        assert f"{cause.capitalize()} takes up to" in advice(report)[0]
        assert main(["report", str(tmp_path / f"{name}.json")]) == 0
        for text in capsys.readouterr().out, (tmp_path / f"{name}.html").read_text():
            assert f"The cause is {cause} on rank 1." in " ".join(text.split())
    sizes = {each.series.kind: each.bytes for each in report.others if each.repeats == 14}
    assert sizes == {
        "allreduce": 4 * 64 * 65,
        "reduce": 8,
        "gather": 8,
        "scatter": 16,
        "barrier": 0,
    }
    assert report.torch_groups == {1: [0, 1]}


@pytest.mark.parametrize(
    "option",
    [
        "compression=hvd.Compression.int8",
        "compression=hvd.Compression.power_sgd(2)",
        "overlap_forward=True",
    ],
    ids=["int8", "power_sgd", "overlap_forward"],
)
def test_a_bucket_that_travels_in_parts_is_one_reduction(program, tmp_path, option):
    source = f"""
    import torch
    import rondel.torch as hvd

    hvd.init()
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer = hvd.distribute(model, optimizer, bucket_bytes=1 << 20, {option})
    for step in range(6):
        optimizer.zero_grad()
        model(torch.rand(2, 1024)).mean().backward()
        optimizer.step()
    optimizer.state_dict()
    """
    job = program(source, ranks=2, hosts=["h1", "h2"], env={"RONDEL_TIMELINE": "trace.json"})
    assert job.status == 0, job.output
    report = analyse(read(tmp_path / "trace.json"))
    assert [step.number for step in report.steps] == [2, 3, 4, 5, 6]
    assert report.reductions == 1
    others = {each.series.role or each.series.name for each in report.others}
    assert others <= {"checksums", "step", "first step() of optimizer 1"}
    said = " ".join(advice(report))
    assert not any(word in said for word in ("times a step", "no_sync", "shard", "_async"))

    # The names are for people, and here they say independently which calls were a bucket's.
    events = [e for e in json.loads((tmp_path / "trace.json").read_text()) if e["pid"] == 0]
    assert sorted(each.series.bucket for each in report.buckets) == [1, 2, 3]
    for each in report.buckets:
        name = f"gradients of optimizer 1, bucket {each.series.bucket}"
        sizes = [event["args"]["bytes"] for event in events if name in event["name"]]
        count = len(sizes) // 6
        assert count > 1
        assert (each.series.optimizer, each.repeats, each.bytes) == (1, 5, sum(sizes[-count:]))

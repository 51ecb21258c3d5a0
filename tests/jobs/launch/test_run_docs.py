"""The samples of the pages that start jobs.

A block that starts with `# NAME` is a file. A `text` block holds lines that the one before prints.
"""

import re

import pytest
from harness import launcher, shell

from rondel._horovod_options import OPTIONS

DOCS = launcher.TESTS.parent / "docs"
BLOCK = re.compile(r"(?ms)^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?")
BLOCKS = [
    (page, *block)
    for page in ("run.md", "cluster.md", "horovod.md", "elastic.md", "launchers.md")
    for block in BLOCK.findall((DOCS / page).read_text())
]
FILES = {code.split()[1]: code for _, _, code, _ in BLOCKS if code.startswith("# ")}
SAMPLES = [block for block in BLOCKS if block[1] in ("sh", "python") and block[2][:2] != "# "]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: f"{sample[0]}: {sample[2][:40]}")
def test_a_sample_prints_what_the_page_says(sample, tmp_path):
    page, language, code, printed = sample
    job = shell.run(
        "python sample" if language == "python" else "bash -e sample",
        tmp_path,
        hosts=2 if page == "cluster.md" else 0,
        env=shell.allocation("2(x2)") if "#SBATCH" in code else {},
        files=FILES | {"sample": code, "bin/srun": shell.SRUN},
    )
    assert job.status == 0, job.output
    assert set(printed.splitlines()) <= set(job.output.splitlines())


@pytest.mark.parametrize("hosts", [0, pytest.param(2, marks=pytest.mark.thorough)])
def test_the_tutorial_prints_what_it_says_at_each_stage(hosts, tmp_path):
    blocks = BLOCK.findall((DOCS / "tutorial.md").read_text())
    files = {code.split()[1]: code for language, code, _ in blocks if language == "python"}
    alone, two_ranks, compare, two_hosts = (block for block in blocks if block[0] == "sh")
    for _, code, printed in (alone, two_hosts) if hosts else (alone, two_ranks, compare):
        job = shell.run(code, tmp_path, hosts=hosts, files=files, timeout=120)
        assert job.status == 0, job.output
        assert printed and set(printed.splitlines()) <= set(job.output.splitlines()), job.output


def test_the_page_lists_every_tuning_option():
    page = (DOCS / "run.md").read_text()
    for option in OPTIONS:
        flag = option.flag
        variable = option.variable.removeprefix("HOROVOD_")
        assert re.search(rf"\| `{flag}`[^|]*\| `{option.key}` \| `{variable}`", page), flag

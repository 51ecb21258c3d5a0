"""The samples of the pages that start jobs.

A block that starts with `# NAME` is a file. A `text` block holds lines that the one before prints.
"""

import re

import pytest
from harness import launcher, shell

from rondel._horovod_options import OPTIONS

DOCS = launcher.TESTS.parent / "docs"
BLOCKS = [
    (page, *block)
    for page in ("run.md", "cluster.md", "horovod.md", "elastic.md")
    for block in re.findall(
        r"(?ms)^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", (DOCS / page).read_text()
    )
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


def test_the_page_lists_every_tuning_option():
    page = (DOCS / "run.md").read_text()
    for option in OPTIONS:
        flag = option.flag
        variable = option.variable.removeprefix("HOROVOD_")
        assert re.search(rf"\| `{flag}`[^|]*\| `{option.key}` \| `{variable}`", page), flag

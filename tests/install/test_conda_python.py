"""conda-forge builds Python against an old glibc, so its `os` lacks calls such as memfd_create."""

import os
import shutil
import sys
import sysconfig

import pytest
from harness import launcher, shell

PROGRAM = """
    import sys
    import numpy, rondel

    rondel.init()
    total = rondel.allreduce(numpy.full(50_000, rondel.rank() + 1), op=rondel.Sum)
    print(total[-1], sys.base_prefix)
"""


@pytest.mark.thorough
@pytest.mark.timeout(420)
def test_two_ranks_run_on_conda_forges_python(launch, tmp_path):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    prefix, version = tmp_path / "conda", sysconfig.get_python_version()
    create = ["micromamba", "create", "-qy", "-p", prefix, "--override-channels"]
    made = launch([*create, "-c", "conda-forge", f"python={version}"], mpi=None, timeout=300)
    assert made.status == 0, made.output
    # It borrows this environment's packages and its Open MPI.
    borrowed = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    (prefix / f"lib/python{version}/site-packages/borrowed.pth").write_text(borrowed)
    library = os.path.join(sys.prefix, "lib/libmpi.so.40")
    env = {"MPI4PY_LIBMPI": library, "RONDEL_MPIRUN": launcher.PROGRAMS / "mpirun"}
    script = f"PATH={prefix}/bin:$PATH; python {launcher.PROGRAMS}/rondel run -np 2 python p.py"
    job = shell.run(script, tmp_path, env=env, files={"p.py": PROGRAM})
    assert job.status == 0, job.output
    assert shell.said(job) == {0: [f"3 {prefix}"], 1: [f"3 {prefix}"]}

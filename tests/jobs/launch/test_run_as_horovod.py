"""`rondel run --as-horovod`"""

from harness import shell
from harness.shell import each_mpi

LIBRARY = """
    import importlib, importlib.metadata, importlib.util, os, pickle, pkgutil, subprocess, sys

    assert "rondel" not in sys.modules, "every Python of the job would pay for it"
    assert sys.modules["sitecustomize"].MINE and sys.runs_of_mine == 1
    assert importlib.metadata.version("horovod") == "0.28.1"
    assert importlib.util.find_spec("horovod") and os.environ["RONDEL_WAIT"] == "step"

    import horovod.torch as hvd
    import horovod, rondel.torch
    from horovod.runner import run
    from horovod.torch.mpi_ops import allreduce

    assert hvd is horovod.torch is rondel.torch and allreduce is hvd.allreduce
    assert run is horovod.run is horovod.runner.run is rondel.run
    assert horovod.common.exceptions.HorovodInternalError is hvd.HorovodInternalError
    assert horovod.__version__ == "0.28.1" != rondel.__version__
    for module in pkgutil.walk_packages(hvd.__path__, "rondel.torch."):
        alias = importlib.import_module(module.name.replace("rondel", "horovod"))
        assert alias is sys.modules[module.name] and alias.__spec__.name == module.name
    assert pickle.loads(b"chorovod.torch.compression\\nCompression\\n.") is hvd.Compression

    def refusal(statement):
        try:
            exec(statement, {})
        except ImportError as error:
            return str(error)

    assert "MXNet's makers have retired it" in refusal("import horovod.mxnet")
    assert "rondel.tensorflow needs tensorflow" in refusal("import horovod.tensorflow.keras")
    from horovod.runner.common.util.env import get_env_rank_and_size

    assert get_env_rank_and_size() == (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    from horovod.common.elastic import ObjectState
    from horovod.torch.elastic.state import TorchState

    assert TorchState is sys.modules["rondel.torch"].elastic.TorchState
    assert issubclass(TorchState, ObjectState)
    assert "is not supported" in refusal("from horovod import mxnet")
    assert "No module named 'horovod.torch.nothing'" in refusal("import horovod.torch.nothing")

    child = "import horovod, rondel; assert horovod.run is rondel.run"
    subprocess.run([sys.executable, "-c", child], check=True)
    print("checked")
"""


def test_horovods_modules_are_rondels_and_only_then(tmp_path):
    mine = "import sys; MINE = True; sys.runs_of_mine = getattr(sys, 'runs_of_mine', 0) + 1"
    files = {"p.py": LIBRARY, "site/sitecustomize.py": mine, "site/horovod.py": "print('real')"}
    script = """
        rondel run --as-horovod -np 1 python p.py
        rondel run -np 1 python -c 'import rondel, horovod'
    """
    job = shell.run(script, tmp_path, env={"PYTHONPATH": tmp_path / "site"}, files=files)
    assert shell.said(job) == {0: ["checked", "real"]}, job.output


@each_mpi
def test_a_script_that_calls_horovod_run_needs_no_edit(mpi, tmp_path):
    files = {
        "code/helper.py": """
            def work():
                import horovod, os
                horovod.init()
                return horovod.rank(), horovod.size(), os.environ["HOROVOD_SIZE"]
        """,
        "code/p.py": "import helper, horovod; print(horovod.run(helper.work, np=2, use_gloo=True))",
    }
    job = shell.run("rondel run --as-horovod -np 1 python code/p.py", tmp_path, mpi, files=files)
    assert shell.said(job) == {0: ["[(0, 2, '2'), (1, 2, '2')]"]}, job.output
    assert "no effect" not in job.output and "np is an old name" in job.output


def test_a_function_may_import_horovod_and_old_mpi_arguments_count(tmp_path):
    source = """
        import os, rondel

        def work():
            import horovod
            return horovod.__version__, os.environ["FOO"]

        print(rondel.run(work, as_horovod=True, mpi_args="-bind-to none -map-by slot -x FOO=new"))
    """
    job = shell.run("FOO=old python p.py", tmp_path, files={"p.py": source})
    assert job.output == "[('0.28.1', 'new')]\n"

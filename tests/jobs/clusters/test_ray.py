"""`RayExecutor` and Ray Train, on a real Ray."""

import os
import re
import signal
import time

import cluster_work as work
import pytest
from harness import shell

import rondel

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("ray")]


@pytest.fixture
def executor(ray):
    """`executor(**options)` makes an executor, which is shut down when the test ends."""
    from rondel.ray import RayExecutor

    made = []

    def make(settings=None, **options):
        made.append(RayExecutor(RayExecutor.create_settings(**settings or {}), **options))
        return made[-1]

    yield make
    for one in made:
        one.shutdown()


def assert_all_is_free(ray):
    deadline = time.monotonic() + 15
    while ray.available_resources().get("CPU") != 6 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert ray.available_resources().get("CPU") == 6


def test_ranks_train_like_one_process_and_keep_their_objects(executor, ray, private, tmp_path):
    class Counter:
        def __init__(self, start, *, step):
            import atexit

            rondel.init()
            self.value = start + step * rondel.rank()
            atexit.register((tmp_path / str(rondel.rank())).touch)

    def add(counter):
        counter.value += 1
        return counter.value

    job = executor(num_workers=3)
    job.start(Counter, [10], {"step": 100}, extra_env_vars={"MINE": 7})
    work.assert_like_one_process(job.run(work.train_with_rondel), 3)
    work.assert_places(places := job.run(work.place), 3)
    assert [variables["MINE"] for _, variables, _ in places] == ["7"] * 3
    assert job.run(work.total, [10], {"offset": 5}) == [65, 66, 67]
    assert job.execute(add) == [11, 111, 211]
    assert job.execute_single(add) == 12
    with pytest.raises(ZeroDivisionError):
        job.execute_single(lambda _: 1 / 0)
    with pytest.raises(rondel.RondelError, match=r"unpickle the result of rank 0 .*no number"):
        job.execute_single(lambda _: work.Unreadable())
    assert job.execute(add) == [13, 112, 212]
    assert ray.get(job.run_remote(work.total), timeout=60) == [6, 7, 8]
    assert job.run(lambda: (rondel.shutdown(), work.total())[1]) == [6, 7, 8]

    found, pids = job.run(work.secret_and_command_lines), job.run(os.getpid)
    job.shutdown()
    work.assert_ended(pids)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]
    assert_all_is_free(ray)
    (secret,) = {secret for secret, _ in found}
    assert not any(secret in lines for _, lines in found)
    logs = [path for path in private[0].glob("ray/session_2*/logs/**/*") if path.is_file()]
    assert logs and not any(secret.encode() in path.read_bytes() for path in logs)


def test_each_node_gets_its_share_and_each_rank_its_gpu(executor, ray):
    job = executor({"nics": {"lo"}}, num_hosts=2, num_workers_per_host=2, use_gpu=True)
    job.start()
    nodes = job.run(lambda: ray.get_runtime_context().get_node_id())
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
    work.assert_places(places := job.run(work.place), 4)
    own = job.run(ray.get_gpu_ids)
    for rank, (_, variables, _) in enumerate(places):
        visible = variables["CUDA_VISIBLE_DEVICES"].split(",")
        assert sorted(visible) == ["0", "1"] and variables["NCCL_SOCKET_IFNAME"] == "lo"
        assert [visible[rank % 2]] == [str(gpu) for gpu in own[rank]]

    class Node:
        def __reduce__(self):  # The relay is the first to unpickle a result.
            return (lambda: ray.get_runtime_context().get_node_id()), ()

    assert set(ray.get(job.run_remote(Node), timeout=60)) == {
        ray.get_runtime_context().get_node_id()
    }

    pids = job.run(os.getpid)
    with pytest.raises(rondel.RondelError, match=r"rank 0 on \S+ is lost"):
        job.execute_single(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    work.assert_ended(pids)
    assert_all_is_free(ray)


@pytest.mark.parametrize(
    ("how", "error", "text"),
    [
        *work.FAILURES,
        ("kill", rondel.RondelError, r"rank 1 on \S+ is lost"),
        ("return", rondel.RondelError, "the end of RayExecutor's function"),
    ],
)
def test_the_caller_gets_the_cause_of_a_failure(executor, ray, how, error, text):
    job = executor(num_workers=2)
    job.start()
    pids = job.run(os.getpid)
    with pytest.raises(error, match=text) as caught:
        job.run(work.fail, [how])
    if error is KeyError:
        assert re.search(r"(?s)rank 1 on .*cluster_work.py.* in fail", str(caught.value.__cause__))
    work.assert_ended(pids)
    assert_all_is_free(ray)
    with pytest.raises(rondel.RondelError, match=r"call start\(\)"):
        job.run(work.total)


def test_any_result_of_run_remote_gives_the_cause_and_the_executor_starts_again(executor, ray):
    job = executor(num_workers=2)
    job.start()
    with pytest.raises(KeyError, match="no such shard"):
        ray.get(job.run_remote(work.fail, ["raise"])[0], timeout=60)
    job.shutdown()
    job.start()
    assert job.run(work.total) == [3, 4]
    pids = job.run(os.getpid)
    job.run_remote(time.sleep, [600])
    job.shutdown()
    work.assert_ended(pids)


def test_a_slow_download_does_not_skip_the_check_of_the_weights(executor, ray, monkeypatch):
    job = executor(num_workers=2)
    job.start()
    job.run_remote(work.drift)
    calls, wait = job._unawaited, ray.wait
    wait(calls, num_returns=2, timeout=120, fetch_local=False)

    def slow_wait(refs, *, fetch_local=True, **options):
        is_slow = fetch_local and set(refs) & set(calls)
        return ([], refs) if is_slow else wait(refs, fetch_local=fetch_local, **options)

    monkeypatch.setattr(ray, "wait", slow_wait)
    with pytest.raises(rondel.MismatchError, match="bias"):
        job.shutdown()


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_dropped_executor_frees_its_resources_after_its_calls(ray, tmp_path, is_pending):
    from rondel.ray import RayExecutor

    def wait_for_file():
        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return "done"

    job = RayExecutor(num_workers=1)
    job.start()
    pids = job.run(os.getpid)
    results = job.run_remote(wait_for_file) if is_pending else []
    del job
    (tmp_path / "go").touch()
    assert ray.get(results, timeout=60) == ["done"] * is_pending
    work.assert_ended(pids)
    assert_all_is_free(ray)


def test_too_few_resources_are_an_error_after_the_timeout(executor, ray):
    job = executor({"placement_group_timeout_s": 1}, num_hosts=3)
    with pytest.raises(TimeoutError, match=r"1 on each of 3 nodes, within 1 s.* has 6 CPUs"):
        job.start()
    assert_all_is_free(ray)


def test_the_workers_use_the_current_placement_group(ray):
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    from rondel.ray import RayExecutor

    def trial():
        job = RayExecutor(num_workers=2)
        job.start()
        results = job.run(lambda: (work.total(), ray.util.get_current_placement_group().id))
        job.shutdown()
        return results

    group = ray.util.placement_group([{"CPU": 3}, {"CPU": 3}])  # Nothing is left outside it.
    try:
        strategy = PlacementGroupSchedulingStrategy(group)
        result = ray.remote(trial).options(scheduling_strategy=strategy).remote()
        assert ray.get(result, timeout=120) == [(3, group.id), (4, group.id)]
    finally:
        ray.util.remove_placement_group(group)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({}, ValueError, "either num_workers or num_hosts"),
        ({"num_workers": 2, "num_hosts": 1}, ValueError, "either num_workers or num_hosts"),
        ({"num_workers": 0}, ValueError, "num_workers must be"),
        ({"num_workers": 2, "num_workers_per_host": 2}, ValueError, "goes with num_hosts"),
        ({"num_workers": 2, "gpus_per_worker": 1}, ValueError, "needs use_gpu"),
        ({"num_workers": 2, "cpus_per_worker": "1"}, ValueError, "cpus_per_worker must be"),
        ({"min_workers": 1}, NotImplementedError, "min_workers .*rondel run --min-np"),
        ({"num_workers": 2, "reset_limit": 0}, NotImplementedError, "reset_limit"),
        ({"settings": {"ssh_str": "key"}}, ValueError, "no ssh"),
        ({"settings": {"timeout_s": 0}}, ValueError, "timeout_s must be"),
    ],
)
def test_bad_arguments_are_refused(executor, options, error, text):
    with pytest.raises(error, match=text):
        executor(**options)


def test_the_elastic_executor_and_its_callbacks_are_refused(executor):
    from rondel.ray import ElasticRayExecutor

    with pytest.raises(NotImplementedError, match="rondel run --min-np"):
        ElasticRayExecutor.create_settings(min_np=1)
    with pytest.raises(ValueError, match="callbacks"):
        executor(num_workers=1).run(work.total, callbacks=[print])


def test_a_script_that_imports_horovod_needs_no_edit(ray, tmp_path):
    script = """
        import os, ray
        from horovod.ray import RayExecutor

        def work():
            import horovod
            horovod.init()
            return horovod.allgather_object(horovod.rank()), os.environ["RONDEL_CONVENTIONS"]

        ray.init()
        executor = RayExecutor(RayExecutor.create_settings(), num_workers=2)
        executor.start()
        print(executor.run(work))
        executor.shutdown()
    """
    job = shell.run("rondel run --as-horovod -np 1 python p.py", tmp_path, files={"p.py": script})
    assert job.status == 0 and repr([([0, 1], "horovod")] * 2) in job.output, job.output


def test_ray_train_takes_rondel_as_its_back_end(ray, tmp_path):
    import json

    import ray.train
    from ray.train.torch import TorchConfig, TorchTrainer, prepare_model

    def loop():
        import torch.distributed as dist

        assert dist.get_backend() == "rondel"
        rank, size = dist.get_rank(), dist.get_world_size()
        with_ddp = work.train(rank, size, lambda model, _: prepare_model(model))
        (tmp_path / f"{rank}.json").write_text(json.dumps([with_ddp, work.train_with_rondel()]))

    TorchTrainer(
        loop,
        torch_config=TorchConfig(backend="rondel", timeout_s=120),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for weights in zip(*results, strict=True):
        work.assert_like_one_process(weights, 2)


def test_the_manuals_sample_prints_what_it_says(ray, capsys):
    for code, printed in work.samples("Ray"):
        exec(code, {"__name__": "__main__"})
        assert printed in capsys.readouterr().out


def test_the_example_learns(ray, launch):
    job = launch(work.ROOT / "examples/ray_regression.py", mpi=None)
    assert job.status == 0, job.output
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", job.output)]
    assert len(losses) == 5 and losses[-1] < 0.02 < losses[0]

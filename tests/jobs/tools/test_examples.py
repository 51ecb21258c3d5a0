"""The examples, run as a user runs them."""

import re
import shlex
from pathlib import Path

import pytest
from harness import shell

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


@pytest.mark.parametrize(
    "ranks", [2, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 3, 5))]
)
def test_digits_learns(launch, ranks):
    job = launch(EXAMPLES / "digits.py", ranks=ranks)
    assert job.status == 0, job.output
    (accuracy,) = re.findall(r"accuracy: ([\d.]+)% of 360 held-out images", job.output)
    assert 95 <= float(accuracy) <= 100
    assert job.output.count(" 0/20 ") == 1, "only rank 0 starts a progress bar"
    assert " 20/20 " in job.output


@pytest.mark.thorough
def test_synthetic_benchmark_reports_samples_a_second(launch):
    flags = "--batch-size 2 --image-size 32 --sequence-length 4 --iterations 1 --warmup 0 --fused"
    job = launch([EXAMPLES / "synthetic_benchmark.py", *flags.split()])
    assert job.status == 0, job.output
    assert re.search(r"model +no communication +DDP +Rondel +Rondel / DDP", job.output)
    for model in "resnet50", "transformer":
        (row,) = re.findall(rf"^{model} +(.*)$", job.output, re.MULTILINE)
        alone, ddp, ours, over_ddp, over_alone = map(float, row.split())
        assert min(alone, ddp, ours) > 0
        # The figures are printed to two decimals.
        assert over_ddp == pytest.approx(ours / ddp, rel=0.05, abs=0.01)
        assert over_alone == pytest.approx(ours / alone, rel=0.05, abs=0.01)


def test_the_horovod_script_learns_with_no_edit(tmp_path):
    script = shlex.quote(str(EXAMPLES / "horovod_digits.py"))
    job = shell.run(f"rondel run --as-horovod -np 2 python {script}", tmp_path, timeout=120)
    assert job.status == 0, job.output
    (accuracy,) = re.findall(r"epoch 15: ([\d.]+)% of 360", job.output)
    assert 95 <= float(accuracy) <= 100
    assert "Warning" not in job.output


@pytest.mark.thorough
def test_a_second_job_gives_the_same_bits(program):
    source = """
        import torch
        import rondel.torch as hvd

        hvd.init()
        torch.manual_seed(hvd.rank())
        model = torch.nn.Sequential(*(torch.nn.Linear(60, 60) for _ in range(4)))
        optimizer = torch.optim.Adam(model.parameters())
        hvd.distribute(model, optimizer, bucket_bytes=10_000)
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(4, 60)).square().mean().backward()
            optimizer.step()
        if hvd.rank() == 0:
            print(hash(tuple(torch.nn.utils.parameters_to_vector(model.parameters()).tolist())))
    """
    first, second = (program(source, ranks=3) for _ in range(2))
    assert first.status == second.status == 0, first.output + second.output
    assert first.output == second.output


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_gpt2_has_one_processs_losses_across_a_resume_on_more_ranks(launch, tmp_path):
    """It downloads the model."""
    text = tmp_path / "text.txt"
    lines = (f"Line {n} says {'more ' * (n % 7)}caf\u00e9.\r\n\r\n" for n in range(40))
    text.write_bytes("".join(lines).encode("utf-8-sig"))

    def losses(folder, steps, **options):
        flags = (
            "--text",
            text,
            "--checkpoint",
            tmp_path / folder,
            "--batch-size",
            5,
            "--steps",
            steps,
        )
        job = launch(
            [EXAMPLES / "finetune_gpt2.py", *flags, "--micro-batch", 2], timeout=280, **options
        )
        assert job.status == 0, job.output
        return [float(loss) for loss in re.findall(r"(?m)^step +\d+ +loss ([\d.]+)", job.output)]

    alone = losses("alone", 4, mpi=None)
    assert len(alone) == 4 and alone[-1] < alone[0]
    assert losses("job", 2, ranks=2) + losses("job", 4, ranks=3) == pytest.approx(alone, abs=1e-3)


@pytest.mark.thorough
@pytest.mark.timeout(1200)
def test_gpt2_trains_at_stages_2_and_3_under_a_cap_at_which_stage_1_fails(tmp_path):
    """It downloads the model."""

    def train(start, flags):
        example = f"python {EXAMPLES}/finetune_gpt2.py --model openai-community/gpt2"
        job = shell.run(f"OMP_NUM_THREADS=1 {start} {example} {flags}", tmp_path, timeout=280)
        return job, [float(loss) for loss in re.findall(r"step +\d+ +loss ([\d.]+)", job.output)]

    job, alone = train("", "--steps 4 --checkpoint alone")
    assert job.status == 0 and len(alone) == 4, job.output
    capped = f"rondel run -np 4 prlimit --data={1850 << 20}"
    job, _ = train(capped, "--steps 2 --shard 1")
    assert job.status != 0 and "can't allocate memory" in job.output, job.output
    first, early = train(capped, "--steps 2 --shard 2")
    second, late = train(capped, "--steps 4 --shard 3")
    assert first.status == second.status == 0, first.output + second.output
    assert early + late == pytest.approx(alone, abs=1e-3)


@pytest.mark.thorough
def test_the_elastic_example_ends_alike_after_a_kill(tmp_path):
    script = f"""
        run="rondel run -np 3 --min-np 2 -H localhost:3 python {EXAMPLES}/elastic_digits.py"
        $run --epochs 30
        $run --epochs 30 --shard >log 2>&1 &
        until grep -q "epoch 10" log; do sleep 0.02; done
        kill -9 $(sed -n 's/.*process \\(.*\\) is rank 0.*/\\1/p' log)
        wait $!
        cat log
    """
    job = shell.run(script, tmp_path, timeout=240)
    assert job.status == 0 and "resuming from commit" in job.output, job.output
    first, second = map(float, re.findall(r"held-out loss ([\d.]+)", job.output))
    assert first == pytest.approx(second, abs=2e-3) and first < 0.5


@pytest.mark.thorough
def test_the_batch_follows_the_noise_scale(launch):
    job = launch(EXAMPLES / "adaptive_batch.py", ranks=2)
    assert job.status == 0, job.output
    epochs = re.findall(r"steps of +(\d+) images, .* noise scale (\S+)", job.output)
    batches, noises = ([float(epoch[column]) for epoch in epochs] for column in (0, 1))
    assert len(epochs) == 20 and batches[-1] >= 4 * batches[0]
    for before, noise, after in zip(batches, noises, batches[1:], strict=False):
        assert after == pytest.approx(max(before, min(noise, 2 * before, 256)), abs=2.5)
    (accuracy,) = re.findall(r"accuracy: ([\d.]+)%", job.output)
    assert float(accuracy) >= 95


@pytest.mark.thorough
def test_dlrm_learns_alike_on_any_number_of_ranks(launch):
    def losses(**options):
        job = launch([EXAMPLES / "dlrm.py", "--steps", 200], **options)
        assert job.status == 0, job.output
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", job.output)]

    alone = losses(mpi=None)
    assert len(alone) == 5 and alone[-1] < 0.8 * alone[0]
    assert losses(ranks=3) == pytest.approx(alone, abs=5e-3)

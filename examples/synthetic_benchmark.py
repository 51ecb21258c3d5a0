"""Measures samples a second on random data: with Rondel, with DDP, and with no communication.

    mpirun -n 2 python examples/synthetic_benchmark.py
    mpirun -n 2 python examples/synthetic_benchmark.py --model resnet50 --device cuda

The three take turns within one job, as in `rondel bench step`, whose models and timing loop this
script borrows. To see how a training script uses Rondel, read digits.py.
"""

import argparse

import torch
from tabulate import tabulate

from rondel.bench import workloads
from rondel.bench.job import Job
from rondel.bench.step import compare
from rondel.cli.parser import Parser, at_least, some_of

MODELS = {
    "resnet50": lambda flags: workloads.resnet50(flags.batch_size, flags.image_size),
    "transformer": lambda flags: workloads.transformer(flags.batch_size, flags.sequence_length),
}


def parse_flags() -> argparse.Namespace:
    parser = Parser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    flag = parser.add_argument
    flag("--model", type=some_of(*MODELS), default="all", help=f"{', '.join(MODELS)} or all")
    flag("--batch-size", type=at_least(1), default=4, help="images or sequences on each rank")
    flag("--image-size", type=at_least(1), default=224, help="pixels on a side, for resnet50")
    flag("--sequence-length", type=at_least(1), default=64, help="tokens, for the transformer")
    flag("--iterations", type=at_least(1), default=8, help="timed steps of each contender")
    flag("--warmup", type=at_least(0), default=3, help="untimed steps before them")
    flag("--fused", action="store_true", help="use AdamW with fused=True")
    flag("--device", choices=["cpu", "cuda"], default="cpu", help="on cuda, DDP runs over NCCL")
    flags = parser.parse_args()
    if "resnet50" in flags.model and flags.batch_size == 1 and flags.image_size <= 32:
        parser.error("resnet50's batch norm needs --batch-size above 1 or --image-size above 32")
    return flags


def main() -> None:
    flags = parse_flags()
    with Job(flags.device) as job:
        job.say(job.describe())
        rows = []
        for name in flags.model:
            torch.manual_seed(job.rank)
            workload = MODELS[name](flags)
            step = compare(
                job, workload, rounds=flags.iterations, warmup=flags.warmup, fused=flags.fused
            )
            job.say(f"# {name}: {step.path}")
            samples = flags.batch_size * job.size
            alone, ddp, ours = (samples / s for s in (step.no_communication, step.ddp, step.rondel))
            rows.append([name, alone, ddp, ours, ours / ddp, ours / alone])

        job.say(f"\nSamples a second over all ranks, with {flags.batch_size} a step on each:\n")
        headers = ["model", "no communication", "DDP", "Rondel"]
        headers += ["Rondel / DDP", "Rondel / no communication"]
        job.say(tabulate(rows, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()

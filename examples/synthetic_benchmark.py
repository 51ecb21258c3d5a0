"""Measures samples a second on random data: with Rondel, with DDP, and with no communication.

    rondel run -np 2 python examples/synthetic_benchmark.py
    rondel run -np 2 python examples/synthetic_benchmark.py --model resnet50 --device cuda

A step can vary by half from one job to the next, so the three take turns within one job. To time
your own model, add it to MODELS. The script needs tabulate, which the `examples` extra brings.
"""

import argparse
import copy
import inspect
import os
import random
import time

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import rondel.torch as hvd


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow, self.widen = convolution(channels, width, 1), convolution(width, 4 * width, 1)
        self.middle = convolution(width, width, 3, stride)
        projects = channels != 4 * width
        self.shortcut = convolution(channels, 4 * width, 1, stride) if projects else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        residual = self.widen(self.middle(self.narrow(images).relu_()).relu_())
        return (residual + self.shortcut(images)).relu_()


def resnet50(flags: argparse.Namespace) -> tuple[nn.Module, Tensor, Tensor]:
    model = nn.Sequential(convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    channels = 64
    for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(blocks):
            model.append(Bottleneck(channels, width, stride if block == 0 else 1))
            channels = 4 * width
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)])
    images = torch.randn(flags.batch_size, 3, flags.image_size, flags.image_size)
    return model, images, torch.randint(1000, (flags.batch_size,))


def transformer(flags: argparse.Namespace) -> tuple[nn.Module, Tensor, Tensor]:
    layers = [nn.TransformerEncoderLayer(384, 6, 1536, 0.0, batch_first=True) for _ in range(6)]
    model = nn.Sequential(nn.Embedding(8192, 384), *layers, nn.Linear(384, 8192), nn.Flatten(0, 1))
    tokens, targets = torch.randint(8192, (2, flags.batch_size, flags.sequence_length))
    return model, tokens, targets.flatten()


MODELS = {"resnet50": resnet50, "transformer": transformer}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flag = parser.add_argument
    flag("--model", default="all", help=f"all, or a comma-separated list from {', '.join(MODELS)}")
    flag("--batch-size", type=int, default=4, help="images or sequences on each rank")
    flag("--image-size", type=int, default=224, help="pixels on a side, for resnet50")
    flag("--sequence-length", type=int, default=64, help="tokens, for the transformer")
    flag("--iterations", type=int, default=8, help="timed steps of each contender")
    flag("--warmup", type=int, default=3, help="untimed steps before them")
    flag("--fused", action="store_true", help="use AdamW with fused=True")
    flag("--device", choices=["cpu", "cuda"], default="cpu", help="on cuda, DDP runs over NCCL")
    flags = parser.parse_args()
    flags.model = list(MODELS) if flags.model == "all" else flags.model.split(",")
    if unknown := set(flags.model) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()!r}: choose from {', '.join(MODELS)}")
    counts = flags.batch_size, flags.image_size, flags.sequence_length, flags.iterations
    if min(counts) < 1 or flags.warmup < 0:
        parser.error("sizes and --iterations must be at least 1, and --warmup at least 0")
    if "resnet50" in flags.model and flags.batch_size == 1 and flags.image_size <= 32:
        parser.error("resnet50's batch norm needs --batch-size above 1 or --image-size above 32")
    return flags


def time_steps(name: str, flags: argparse.Namespace, device: torch.device) -> list[float]:
    """Return the median seconds of a step with no communication, with DDP and with Rondel."""
    model, inputs, targets = (part.to(device) for part in MODELS[name](flags))
    models = [copy.deepcopy(model) for _ in range(3)]
    optimizers = [
        torch.optim.AdamW(m.parameters(), 1e-6, fused=flags.fused or None) for m in models
    ]
    # DDP gets its best settings. Like Rondel it sends no buffers, an option that torch has renamed.
    known = inspect.signature(DistributedDataParallel).parameters
    buffers = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    models[1] = DistributedDataParallel(models[1], gradient_as_bucket_view=True, **{buffers: False})
    optimizers[2] = hvd.distribute(models[2], optimizers[2])

    seconds, shuffler = torch.zeros(flags.warmup + flags.iterations, 3), random.Random(0)
    for row in seconds:
        # A step inherits its predecessor's cache, so the order changes, alike on every rank.
        for contender in shuffler.sample(range(3), 3):
            hvd.barrier()
            start = time.perf_counter()
            optimizers[contender].zero_grad()
            nn.functional.cross_entropy(models[contender](inputs), targets).backward()
            optimizers[contender].step()
            torch.get_device_module(device).synchronize(device)
            row[contender] = time.perf_counter() - start
    # A step lasts as long as its slowest rank.
    return hvd.allreduce(seconds[flags.warmup :], op=hvd.Max).quantile(0.5, dim=0).tolist()


def main() -> None:
    flags = parse_flags()
    torch.set_flush_denormal(True)
    hvd.init()
    device = hvd.select_gpu() if flags.device == "cuda" else torch.device("cpu")
    hvd.init_process_group("nccl" if flags.device == "cuda" else "gloo")
    # The ranks of a host share its cores.
    cores = max(1, (os.cpu_count() or 1) // hvd.local_size())
    torch.set_num_threads(min(cores, torch.get_num_threads()))
    torch.manual_seed(hvd.rank())

    rows = []
    for name in flags.model:
        samples = flags.batch_size * hvd.size()
        alone, ddp, ours = (samples / seconds for seconds in time_steps(name, flags, device))
        rows.append([name, alone, ddp, ours, ours / ddp, ours / alone])
    if hvd.rank() == 0:
        print(f"# {hvd.describe()}")
        print(f"\nSamples a second over all ranks, with {flags.batch_size} a step on each:\n")
        headers = ["model", "no communication", "DDP", "Rondel"]
        headers += ["Rondel / DDP", "Rondel / no communication"]
        print(tabulate(rows, headers, floatfmt=".2f"))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()

"""Fine-tunes GPT-2 on a text file, at any stage of sharding.

    rondel run -np 2 python examples/finetune_gpt2.py --steps 10
    rondel run -np 3 python examples/finetune_gpt2.py --steps 20 --shard 3    # resumes at step 11

Any number of ranks gives the losses of one process. The script needs transformers, which the `gpt2`
extra brings, and it downloads the model from Hugging Face.
"""

import argparse
import contextlib
import os
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import rondel.torch as hvd

PADDING = -100  # cross_entropy ignores targets with this value.
WARM_UP_STEPS = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flag = parser.add_argument
    flag("--text", type=Path, help="UTF-8, in paragraphs (default: Python's own documentation)")
    flag("--model", default="distilbert/distilgpt2", help="a name at Hugging Face, or a folder")
    flag("--shard", type=int, choices=[1, 2, 3], default=1, help="the stage of sharding")
    flag("--checkpoint", type=Path, default=Path("gpt2-checkpoint"), help="to resume and save")
    flag("--steps", type=int, default=20, help="in all, with those of earlier runs")
    flag("--save-every", type=int, default=100, help="steps; it also saves at the end")
    flag("--batch-size", type=int, default=8, help="paragraphs in a step, over all ranks")
    flag("--micro-batch", type=int, default=2, help="paragraphs in one rank's pass")
    flag("--length", type=int, default=64, help="longer paragraphs are cut into such pieces")
    flag("--lr", type=float, default=1e-4)
    flag("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    for name in ("save_every", "batch_size", "micro_batch", "length"):
        if getattr(arguments, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    return arguments


def read_samples(arguments: argparse.Namespace) -> list[Tensor]:
    """Return the tokens of each paragraph. Lengths differ, so ranks get unequal numbers."""
    try:
        path = arguments.text
        text = path.read_text("utf-8-sig") if path else "\n\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {arguments.text} as UTF-8 text: {error}")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    paragraphs = [part.strip() + tokenizer.eos_token for part in re.split(r"\n\s*\n", text)]
    samples = [
        piece
        for tokens in tokenizer(paragraphs, verbose=False)["input_ids"]
        for piece in torch.tensor(tokens).split(arguments.length + 1)
        if len(piece) > 1
    ]
    if not samples:
        sys.exit(f"{arguments.text} has no text")
    return samples


def folder_of(model: str) -> str:
    """Return the folder with the model's safetensors."""
    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["model*.safetensors*"])


def summed_loss(
    model: nn.Module, samples: list[Tensor], device: torch.device
) -> tuple[Tensor, int]:
    """Return the loss summed over all tokens, and their number. An idle rank takes part too."""
    rows = samples or [torch.full((2,), PADDING)]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING).to(device)
    scores = model(tokens[:, :-1].clamp(min=0), use_cache=False).logits
    loss = nn.functional.cross_entropy(
        scores.flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum"
    )
    return loss, sum(len(sample) - 1 for sample in samples)


def main() -> None:
    arguments = parse_arguments()
    if arguments.device == "cpu":  # A model on the meta device would go to a GPU if there is one.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    device = hvd.select_gpu() if arguments.device == "cuda" else torch.device("cpu")
    samples = read_samples(arguments)

    # The model starts with no memory, and each rank then reads only what it keeps.
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.eval()  # Each rank would draw its own dropout, and the curve would not be one process's.
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=WARM_UP_STEPS)
    weights = folder_of(arguments.model)
    optimizer = hvd.distribute(model, optimizer, shard=arguments.shard, initialize=weights)

    done = 0
    with contextlib.suppress(FileNotFoundError):
        extra = hvd.load_checkpoint(arguments.checkpoint, model, optimizer)
        schedule.load_state_dict(extra["schedule"])
        done = extra["step"]

    for step in range(done + 1, arguments.steps + 1):
        # The batch depends on the step alone, so a job of any size can take over.
        draw = torch.Generator().manual_seed(step)
        batch = torch.randperm(len(samples), generator=draw)[: arguments.batch_size]
        passes = batch.split(size * arguments.micro_batch)
        totals = torch.zeros(2, device=device)
        optimizer.zero_grad()
        for chosen in passes:
            # At stage 2, no_sync() would save messages at the price of whole gradients.
            is_local = arguments.shard == 1 and chosen is not passes[-1]
            with optimizer.no_sync() if is_local else contextlib.nullcontext():
                loss, count = summed_loss(model, [samples[i] for i in chosen[rank::size]], device)
                hvd.weighted_loss(loss, count).backward()
            totals += torch.stack([loss.detach(), loss.new_tensor(count)])
        norm = optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        schedule.step()

        loss, count = hvd.allreduce(totals, op=hvd.Sum).tolist()
        if rank == 0:
            print(f"step {step:4}  loss {loss / count:.5f}  tokens {count:4.0f}  norm {norm:.3f}")
        if step % arguments.save_every == 0 or step == arguments.steps:
            extra = {"step": step, "schedule": schedule.state_dict()}
            hvd.save_checkpoint(arguments.checkpoint, model, optimizer, extra)
    if rank == 0:
        print(f"{arguments.checkpoint} holds step {max(done, arguments.steps)}")
        print(optimizer.describe())


if __name__ == "__main__":
    main()

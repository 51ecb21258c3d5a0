"""Teaches a tiny GPT-2 to count, in Hugging Face's Trainer with a sharded optimizer.

    rondel run -np 2 python examples/transformers_counting.py --steps 30
    rondel run -np 3 python examples/transformers_counting.py --steps 60   # resumes

Only the `Trainer` is Rondel's. The script needs the `transformers` extra, and downloads nothing.
"""

import argparse

import torch
from transformers import EvalPrediction, GPT2Config, GPT2LMHeadModel, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import rondel.torch as hvd
from rondel.transformers import Trainer

BATCH_SIZE = 24  # The ranks share this batch.
TOKENS, LENGTH = 48, 8


def accuracy(result: EvalPrediction) -> dict[str, float]:
    guesses = result.predictions[:, :-1].argmax(axis=-1)
    return {"accuracy": (guesses == result.label_ids[:, 1:]).mean().item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--output", default="counting", help="the folder for checkpoints")
    flags = parser.parse_args()
    hvd.init()  # This is only for hvd.size() and hvd.rank().

    runs = [(start + torch.arange(LENGTH)) % TOKENS for start in range(TOKENS)]
    texts = [{"input_ids": run, "labels": run} for run in runs]
    sizes = {"vocab_size": TOKENS, "n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))
    arguments = TrainingArguments(
        flags.output,
        max_steps=flags.steps,
        per_device_train_batch_size=BATCH_SIZE // hvd.size(),
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        save_steps=30,
    )
    trainer = Trainer(
        model, arguments, train_dataset=texts, compute_metrics=accuracy, rondel={"shard": True}
    )
    hvd.barrier()  # Rank 0 has made the folder.
    trainer.train(resume_from_checkpoint=get_last_checkpoint(flags.output))

    metrics = trainer.evaluate(texts)
    if hvd.rank() == 0:
        print(f"accuracy: {metrics['eval_accuracy']:.1%} after {trainer.state.global_step} steps")


if __name__ == "__main__":
    main()

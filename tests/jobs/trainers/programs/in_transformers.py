"""What each rank does in Hugging Face's Trainer, with a tiny GPT-2 and texts of many lengths."""

import os

import accelerate
import pytest
import torch
import transformers
import twin
from twin import BATCH, PASSES, SAMPLES, STEPS, refused

import rondel.torch as hvd
from rondel.transformers import Trainer

RANKS = int(os.environ.get("WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
MAX_NORM = 1.0


def gpt2(seed=twin.RANK):
    torch.manual_seed(seed)
    sizes = {"vocab_size": SAMPLES, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    rest = {
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rest))
    model.loss_type = "ForCausalLM"
    return model


def texts():
    """A text's first token is its index. The later ones repeat more, and so get clipped."""
    generator, result = torch.Generator().manual_seed(7), []
    for index in range(SAMPLES):
        tokens = torch.randint(SAMPLES if index < 2 * BATCH else 2, (8,), generator=generator)
        tokens[0] = index
        labels = tokens.masked_fill(torch.arange(8) > 3 + index % 5, -100)
        result.append({"input_ids": tokens, "labels": labels})
    return result


def loss_of(model, batch):
    return model(**batch).loss


def alone(steps=STEPS):
    return twin.train_alone(gpt2(0), texts(), loss_of, steps, MAX_NORM)


def arguments(**changes):
    usual = {
        "output_dir": "output",
        "per_device_train_batch_size": BATCH // PASSES // RANKS,
        "gradient_accumulation_steps": PASSES,
        "max_grad_norm": MAX_NORM,
        "num_train_epochs": 1,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return transformers.TrainingArguments(**usual | changes)


class InOrder:
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def trainer_for(model, args, kind=Trainer, **more):
    if "optimizers" not in more:
        more["optimizer_cls_and_kwargs"] = torch.optim.SGD, dict(twin.SGD)
    return type("Ordered", (InOrder, kind), {})(model, args, train_dataset=texts(), **more)


def watched(model):
    """Return the list into which the indexes of the texts go, as the model trains on them."""
    seen = []

    def note(_, args, kwargs):
        seen.extend(kwargs["input_ids"][:, 0].tolist() if model.training else ())

    model.register_forward_pre_hook(note, with_kwargs=True)
    return seen


class AssertsLocalGradients(transformers.TrainerCallback):
    def on_substep_end(self, *_, model, **__):
        first, *_, last = hvd.allgather_object(model.transformer.ln_f.bias.grad.tolist())
        assert first != last


def trains():
    """With use_cpu, the arguments start Gloo before the trainer is made."""
    seen = watched(model := gpt2())
    args = arguments(use_cpu=True, save_strategy="steps", save_steps=2, logging_steps=1)
    trainer = trainer_for(
        model,
        args,
        rondel={"shard": True},
        callbacks=[AssertsLocalGradients],
        compute_metrics=lambda result: {"sum": int(result.label_ids[:, 0].sum())},
    )
    trainer.train()
    twin.assert_like(model, alone(), gpt2(0))
    twin.assert_own_data(seen)
    twin.assert_sharded(model, trainer.optimizer)
    first = loss_of(gpt2(0), torch.utils.data.default_collate(texts()[:BATCH])).item()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(first, rel=1e-4)
    assert trainer.evaluate(texts()[:21])["eval_sum"] == sum(range(21))
    twin.assert_only_rank_0_wrote("output/checkpoint-2/optimizer.pt")
    twin.assert_only_rank_0_wrote("output/checkpoint-2/model.safetensors")


def resumes():
    """Without use_cpu, the arguments take a process with no GPU to be alone."""
    seen = watched(model := gpt2())
    trainer = trainer_for(model, arguments(), rondel={"shard": True})
    trainer.train(resume_from_checkpoint=twin.saved("output/checkpoint-2"))
    twin.assert_like(model, alone(), gpt2(0))
    twin.assert_own_data(seen, range(2, STEPS))
    twin.assert_sharded(model, trainer.optimizer)


def at_later_stages():
    block = transformers.models.gpt2.modeling_gpt2.GPT2Block
    stages = {"shard": 2}, {"shard": 3, "shard_units": block}
    for options, other in stages, stages[::-1]:
        folder = twin.saved(f"stage{options['shard']}")
        args = arguments(output_dir=folder, save_strategy="steps", save_steps=2)
        trainer = trainer_for(model := gpt2(), args, rondel=options)
        trainer.train()
        twin.assert_like(model, alone(), gpt2(0))
        twin.assert_sharded(model, trainer.optimizer)
        expected = loss_of(alone(), torch.utils.data.default_collate(texts()[:1] * BATCH)).item()
        loss = trainer.evaluate(texts()[:1] * BATCH)["eval_loss"]
        assert loss == pytest.approx(expected, rel=1e-4)
        trainer.save_model()
        hvd.barrier()
        twin.assert_like(transformers.GPT2LMHeadModel.from_pretrained(folder), alone(), gpt2(0))
        trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
        twin.assert_like(model, alone(), gpt2(0))

        trainer = trainer_for(model := gpt2(), arguments(), rondel=other)
        trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
        twin.assert_like(model, alone(), gpt2(0))


def in_bfloat16():
    dtypes, model = set(), gpt2()
    model.lm_head.register_forward_hook(lambda _, args, result: dtypes.add(result.dtype))
    trainer_for(model, arguments(use_cpu=True, bf16=True), rondel={"shard": True}).train()
    twin.assert_like(model, alone(), gpt2(0), tolerance=0.03)
    assert dtypes == {torch.bfloat16}


def evaluates_and_then_trains_twice():
    trainer = trainer_for(model := gpt2(), arguments(), rondel={"shard": True})
    trainer.evaluate(texts()[:12])
    trainer.train()
    trainer.train()
    twin.assert_like(model, alone(2 * STEPS), gpt2(0))


def trains_again_after_close():
    for shard in False, True:
        trainer = trainer_for(model := gpt2(), arguments(), rondel={"shard": shard})
        trainer.train()
        trainer.optimizer.optimizer.close()
        trainer.train()
        twin.assert_like(model, alone(2 * STEPS), gpt2(0))


def distribute_is_right_once_the_trainer_is_gone():
    trainer_for(model := gpt2(), arguments(), transformers.Trainer).evaluate(texts()[:4])
    hvd.distribute(model, twin.sgd(model)).step()


def combines_with_a_subclass():
    kind = type("Both", (Trainer, transformers.Seq2SeqTrainer), {})
    args = arguments()
    args.__class__ = transformers.Seq2SeqTrainingArguments
    averaging = {"averaging": hvd.Averaging.local_sgd(3)}
    optimizers = twin.sgd(model := gpt2()), None
    trainer = trainer_for(model, args, kind, optimizers=optimizers, rondel=averaging)
    trainer.train()
    twin.assert_same_on_all(model)
    assert not torch.equal(twin.vector(model), twin.vector(gpt2(0)))


def the_manual_runs():
    twin.run_sample("Hugging Face's Trainer", gpt2(), dataset=texts())


def conflicts_are_refused():
    with refused("overlap_forward=True", "norm"):
        trainer_for(gpt2(), arguments(), rondel={"overlap_forward": True})
    with refused("enable_jit_checkpoint"):
        trainer_for(gpt2(), arguments(enable_jit_checkpoint=True), rondel={"shard": True})
    with refused("FSDP", "shard"):
        trainer_for(gpt2(), arguments(fsdp=True))


def distribute_is_refused():
    name = "rondel.transformers.Trainer(rondel="
    for wraps_in_ddp in False, True:
        for is_the_trainers in True, False:
            args = arguments(use_cpu=wraps_in_ddp)
            optimizer = hvd.distribute(model := gpt2(), twin.sgd(model))
            more = {"optimizers": (optimizer, None)} if is_the_trainers else {}
            with refused(name):
                trainer_for(model, args, transformers.Trainer, **more).train()
            assert torch.equal(twin.vector(model), twin.vector(gpt2(0)))
            optimizer.close()
        trainer = trainer_for(
            model := gpt2(), arguments(use_cpu=wraps_in_ddp), transformers.Trainer
        )
        with refused(name):
            hvd.distribute(model, trainer.create_optimizer())
            trainer.train()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def on_one_rank():
    trainer_for(model := gpt2(), arguments(), rondel={"shard": True}).train()
    assert hvd.size() == 1
    twin.assert_like(model, alone(), gpt2(0))


if __name__ == "__main__":
    twin.main(globals())

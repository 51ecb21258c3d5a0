"""What each rank does in Accelerate."""

import os
from unittest import mock

import accelerate
import torch
import twin
from accelerate import utils
from twin import MAX_NORM, PASSES, STEPS, Regression, refused

import rondel.torch as hvd
from rondel.accelerate import Accelerator


def fresh(kind=Accelerator, **arguments):
    """Accelerate keeps one state for the process."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return kind(gradient_accumulation_steps=PASSES, **arguments)


def loop(accelerator, model, optimizer):
    for batch in accelerator.prepare(twin.loader(accelerator.num_processes)):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch))
            model.note_pass()
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)


def trains():
    accelerator, plain = fresh(rondel={"shard": True}), Regression()
    model, optimizer = accelerator.prepare(plain, twin.sgd(plain))
    assert model is plain
    loop(accelerator, model, optimizer)
    twin.assert_like(model, twin.alone())
    twin.assert_served(model, optimizer)
    assert accelerator.reduce(torch.tensor(float(hvd.rank())), "mean") == (hvd.size() - 1) / 2
    uneven = accelerator.prepare(torch.utils.data.DataLoader(range(7), batch_size=2))
    assert torch.cat([accelerator.gather_for_metrics(b) for b in uneven]).tolist() == [*range(7)]
    accelerator.save_state("state")
    twin.assert_only_rank_0_wrote("state/optimizer.bin")


def resumes():
    accelerator, plain = fresh(rondel={"shard": True}), Regression()
    model, optimizer = accelerator.prepare(plain, twin.sgd(plain))
    accelerator.load_state(twin.saved("state"))
    loop(accelerator, model, optimizer)
    twin.assert_like(model, twin.alone(2 * STEPS))
    twin.assert_served(model, optimizer)


def at_later_stages():
    for stage, other in (2, 3), (3, 2):
        accelerator, plain = fresh(rondel={"shard": stage}), twin.Unwatched()
        model, optimizer = accelerator.prepare(plain, twin.sgd(plain))
        loop(accelerator, model, optimizer)
        twin.assert_like(model, twin.alone())
        twin.assert_sharded(model, optimizer)
        accelerator.save_state(f"stage{stage}")
        accelerator.save_model(model, f"model{stage}")
        hvd.barrier()
        hvd.load_weights(twin.saved(f"model{stage}"), exported := twin.Unwatched())
        twin.assert_like(exported, twin.alone())

        accelerator, plain = fresh(rondel={"shard": other}), twin.Unwatched()
        model = accelerator.prepare(plain)
        optimizer = accelerator.prepare(twin.sgd(model))
        accelerator.load_state(twin.saved(f"stage{stage}"))
        loop(accelerator, model, optimizer)
        twin.assert_like(model, twin.alone(2 * STEPS))
    with refused("each optimizer must train one model"):
        fresh(rondel={"shard": 3}).prepare(twin.sgd(Regression()))


def in_bfloat16():
    accelerator, plain = fresh(rondel={"shard": True}, mixed_precision="bf16"), Regression()
    loop(accelerator, *accelerator.prepare(plain, twin.sgd(plain)))
    twin.assert_like(plain, twin.alone(), tolerance=0.03)
    assert plain.dtypes == {torch.bfloat16}


def prepares_in_any_order():
    for order in "model, optimizer", "optimizer, model", "optimizer model", "layers optimizer":
        accelerator, model = fresh(rondel={"shard": True}), Regression()
        parts = {"model": [model], "layers": model.layers[::2], "optimizer": [twin.sgd(model)]}
        for call in order.split(", "):
            accelerator.prepare(*(part for name in call.split() for part in parts[name]))
        (optimizer,) = accelerator._optimizers
        loop(accelerator, model, optimizer)
        twin.assert_like(model, twin.alone())
        twin.assert_served(model, optimizer)


def a_model_needs_its_optimizer():
    accelerator = fresh()
    teacher = accelerator.prepare(Regression().requires_grad_(False))
    assert torch.equal(twin.vector(teacher), twin.vector(Regression(0)))
    model = accelerator.prepare(Regression())
    with refused("Regression's layers.2", "give that to the trainer"):
        loop(accelerator, model, twin.sgd(model))
    with refused("nothing averages it"):
        loop(accelerator, teacher.requires_grad_(), twin.sgd(teacher))
    model = accelerator.prepare(accelerator.prepare_model(Regression(), evaluation_mode=True))
    with refused("nothing averages it"):
        loop(accelerator, model, twin.sgd(model))


def a_model_joins_an_optimizer_later():
    for options in {"shard": True}, {"averaging": hvd.Averaging.local_sgd(STEPS)}:
        accelerator, model = fresh(rondel=options), Regression()
        first, last = model.layers[::2]
        *_, optimizer = accelerator.prepare(first, last, twin.sgd(first))
        optimizer.add_param_group({"params": list(last.parameters())})
        loop(accelerator, model, optimizer)
        twin.assert_same_on_all(model)
        if "shard" in options:
            twin.assert_like(model, twin.alone())


def with_a_scaler():
    accelerator, plain = fresh(rondel={"shard": True}), Regression()
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64)
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(optimizer.optimizer)
    model, optimizer = accelerator.prepare(plain, twin.sgd(plain))
    loop(accelerator, model, optimizer)
    twin.assert_like(model, twin.alone())


def the_manual_runs():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    twin.run_sample("Accelerate", Regression())


def conflicts_are_refused():
    with refused("DeepSpeed", "shard"):
        fresh(deepspeed_plugin=utils.DeepSpeedPlugin())
    with refused("FSDP"):
        fresh(fsdp_plugin=utils.FullyShardedDataParallelPlugin())
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"), refused("ACCELERATE_USE_FSDP"):
        fresh()
    hook = utils.DistributedDataParallelKwargs(comm_hook=utils.DDPCommunicationHookType.FP16)
    with refused("comm_hook", "compression"):
        fresh(kwargs_handlers=[hook])
    with refused("process_set"):
        fresh(rondel={"process_set": hvd.global_process_set})
    with refused("rondel.torch.join()"):
        fresh().join_uneven_inputs([])
    accelerator, model = fresh(), Regression()
    with refused("Remove the DistributedDataParallel wrapper"):
        accelerator.prepare(torch.nn.parallel.DistributedDataParallel(model), twin.sgd(model))
    fresh(accelerate.Accelerator)
    with refused("as process 0 of 1"):
        Accelerator()


def distribute_is_refused():
    name = "rondel.accelerate.Accelerator(rondel="
    for wraps_in_ddp in False, True:
        for prepares_optimizer in True, False:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
            optimizer = hvd.distribute(model := Regression(), twin.sgd(model))
            accelerator = fresh(accelerate.Accelerator, cpu=wraps_in_ddp)
            with refused(name):
                stepped = accelerator.prepare(optimizer) if prepares_optimizer else optimizer
                loop(accelerator, accelerator.prepare(model), stepped)
            assert torch.equal(twin.vector(model), twin.vector(Regression(0)))
            optimizer.close()
        model, optimizer = accelerator.prepare(plain := Regression(), inner := twin.sgd(plain))
        for either in optimizer, inner:
            with refused(name):
                hvd.distribute(model, either)


def distribute_is_right_where_only_the_data_is_prepared():
    accelerator, model = fresh(accelerate.Accelerator, cpu=True), Regression()
    optimizer = hvd.distribute(model, twin.sgd(model))
    for number, batch in enumerate(accelerator.prepare(twin.loader(hvd.size())), 1):
        accelerator.backward(model(**batch))
        if number % PASSES == 0:
            accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    twin.assert_like(model, twin.alone())


def distribute_is_right_once_the_accelerator_is_gone():
    loader, model = fresh(accelerate.Accelerator).prepare(twin.loader(1)), Regression()
    with refused("delete it and its data loaders"):
        hvd.distribute(model, twin.sgd(model))
    del loader
    hvd.distribute(model, twin.sgd(model)).step()


def alone():
    accelerator, plain = fresh(rondel={"shard": True}), Regression()
    loop(accelerator, *accelerator.prepare(plain, twin.sgd(plain)))
    assert hvd.size() == 1
    twin.assert_like(plain, twin.alone())


if __name__ == "__main__":
    twin.main(globals())

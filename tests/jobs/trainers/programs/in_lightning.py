"""What each rank does in Lightning's Trainer and in Fabric."""

import copy
from unittest import mock

import lightning
import pytest
import torch
import twin
from twin import MAX_NORM, PASSES, STEPS, Regression, refused

import rondel.torch as hvd
from rondel.lightning import RondelStrategy

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Module(lightning.LightningModule):
    def __init__(self, make_optimizer=twin.sgd):
        super().__init__()
        self.model, self.make_optimizer = Regression(), make_optimizer

    def training_step(self, batch):
        return self.model(**batch)

    def on_after_backward(self):
        self.model.note_pass()

    def validation_step(self, batch):
        self.log("loss", self.model(**batch), sync_dist=True, batch_size=len(batch["index"]))

    def configure_optimizers(self):
        return self.make_optimizer(self)


def trainer_with(strategy, **flags):
    usual = {"accumulate_grad_batches": PASSES, "gradient_clip_val": MAX_NORM, "max_epochs": 1}
    return lightning.Trainer(strategy=strategy, **QUIET | usual | flags)


def unshuffled(ranks, epoch):
    """The Trainer's own sampler shuffles, and so puts these samples back in order."""
    samples = twin.samples()
    sampler = torch.utils.data.DistributedSampler(samples, num_replicas=1, rank=0)
    sampler.set_epoch(epoch)
    data = dict(zip(sampler, samples, strict=True))
    return torch.utils.data.DataLoader(data, batch_size=twin.loader(ranks).batch_size)


def fit(module, strategy, ckpt_path=None, **flags):
    trainer = trainer_with(strategy, **flags)
    trainer.fit(module, unshuffled(trainer.world_size, trainer.max_epochs - 1), ckpt_path=ckpt_path)
    return trainer


def trainer_trains():
    trainer = fit(module := Module(), RondelStrategy(shard=True))
    twin.assert_like(module, expected := twin.alone())
    twin.assert_served(module.model, trainer.optimizers[0])
    (metrics,) = trainer.validate(module, twin.loader(hvd.size()), verbose=False)
    assert metrics["loss"] == pytest.approx(twin.loss_on_all(expected), rel=1e-4)
    trainer.save_checkpoint("trainer.ckpt")
    twin.assert_only_rank_0_wrote("trainer.ckpt")


def trainer_resumes():
    fit(module := Module(), RondelStrategy(shard=True), twin.saved("trainer.ckpt"), max_epochs=2)
    twin.assert_like(module, twin.alone(2 * STEPS))
    twin.assert_own_data(module.model.seen)


def trainer_at_later_stages():
    def unwatched():
        (module := Module()).model = twin.Unwatched()
        return module

    for stage, other in (2, 3), (3, 2):
        trainer = fit(module := unwatched(), RondelStrategy(shard=stage))
        (metrics,) = trainer.validate(module, twin.loader(hvd.size()), verbose=False)
        twin.assert_like(module, expected := twin.alone())
        twin.assert_sharded(module, trainer.optimizers[0])
        assert metrics["loss"] == pytest.approx(twin.loss_on_all(expected), rel=1e-4)
        trainer.save_checkpoint(path := twin.saved(f"stage{stage}.ckpt"))
        for each, its in (module, stage), (unwatched(), other):
            fit(each, RondelStrategy(shard=its), path, max_epochs=2)
            twin.assert_like(each, twin.alone(2 * STEPS))


def trainer_in_bfloat16():
    for precision, masters in ("bf16-mixed", False), ("bf16-true", True):
        strategy = RondelStrategy(shard=True, master_weights=masters)
        fit(module := Module(), strategy, precision=precision)
        twin.assert_like(module, twin.alone(), tolerance=0.03)
        assert module.model.dtypes == {torch.bfloat16}


def trainer_with_a_scaler():
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    fit(module := Module(), RondelStrategy(shard=True), plugins=[plugin])
    twin.assert_like(module, twin.alone(), tolerance=0.01)
    assert module.model.dtypes == {torch.float16}


def trainer_with_other_options():
    fit(module := Module(), RondelStrategy(compression=hvd.Compression.fp16))
    twin.assert_like(module, twin.alone(), tolerance=0.01)
    assert not torch.equal(twin.vector(module), twin.vector(twin.alone()))

    module = Module()
    module.on_after_backward = lambda: None
    fit(module, RondelStrategy(overlap_forward=True), gradient_clip_val=None)
    twin.assert_like(module, twin.alone(max_norm=1e9))

    fit(module := Module(), RondelStrategy(averaging=hvd.Averaging.local_sgd(3)))
    twin.assert_same_on_all(module)


def trainer_fits_twice():
    trainer = fit(module := Module(), RondelStrategy(shard=True))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, unshuffled(hvd.size(), epoch=1))
    expected = twin.train_alone(twin.alone(), twin.samples(), lambda m, b: m(**b), STEPS)
    twin.assert_like(module, expected)
    assert module.model.were_local == [True, False] * 2 * STEPS
    twin.assert_like(copy.deepcopy(module), expected)


def trainer_averages_weights_after_another():
    earlier, averaging = fit(module := Module(), RondelStrategy()), hvd.Averaging.local_sgd(3)
    with refused("an earlier optimizer", "close()"):
        fit(module, RondelStrategy(averaging=averaging))
    earlier.optimizers[0].close()
    module.model.were_local.clear()
    fit(module, RondelStrategy(averaging=averaging))
    assert all(module.model.were_local)


def trainer_with_two_optimizers():
    class Manual(Module):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.model(**batch) / PASSES)
            if batch_idx % PASSES == PASSES - 1:
                torch.nn.utils.clip_grad_norm_(self.parameters(), MAX_NORM)
                for optimizer in self.optimizers():
                    optimizer.step()
                    optimizer.zero_grad()

    module = Manual(lambda module: [twin.sgd(layer) for layer in module.model.layers[::2]])
    module.automatic_optimization = False
    fit(module, RondelStrategy(shard=True), accumulate_grad_batches=1, gradient_clip_val=None)
    twin.assert_like(module, twin.alone())


def trainer_starts_its_own_ranks():
    trainer = fit(module := Module(), RondelStrategy(shard=True), devices=2)
    assert hvd.size() == 2
    twin.assert_like(module, twin.alone())
    twin.assert_served(module.model, trainer.optimizers[0])


def trainer_alone():
    fit(module := Module(), RondelStrategy(shard=True))
    assert hvd.size() == 1
    twin.assert_like(module, twin.alone())
    with refused("a group of 1", "rondel run -np 2"):
        trainer_with(RondelStrategy(), devices=2)
    with refused("a group of 1", "rondel run -np 2"):
        fabric_with(RondelStrategy(), devices=2)


def fabric_with(strategy, **flags):
    fabric = lightning.Fabric(strategy=strategy, **flags)
    fabric.launch()
    return fabric


def loop(fabric, model, optimizer):
    for number, batch in enumerate(fabric.setup_dataloaders(twin.loader(fabric.world_size)), 1):
        with fabric.no_backward_sync(model, enabled=number % PASSES != 0):
            fabric.backward(model(**batch) / PASSES)
        model.module.note_pass()
        if number % PASSES == 0:
            fabric.clip_gradients(model, optimizer, max_norm=MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()


def fabric_trains():
    fabric, plain = fabric_with(RondelStrategy(shard=True)), Regression()
    model, optimizer = fabric.setup(plain, twin.sgd(plain))
    loop(fabric, model, optimizer)
    twin.assert_like(plain, twin.alone())
    twin.assert_served(plain, optimizer)
    assert fabric.all_reduce(float(hvd.rank())) == (hvd.size() - 1) / 2
    assert fabric.all_reduce(2 * hvd.rank()) == hvd.size() - 1
    assert fabric.all_gather(hvd.rank()).tolist() == list(range(hvd.size()))
    fabric.save("fabric.ckpt", {"model": model, "optimizer": optimizer})
    twin.assert_only_rank_0_wrote("fabric.ckpt")


def fabric_resumes():
    fabric, plain = fabric_with(RondelStrategy(shard=True)), Regression()
    model = fabric.setup_module(plain)
    optimizer = fabric.setup_optimizers(twin.sgd(model))
    fabric.load(twin.saved("fabric.ckpt"), {"model": model, "optimizer": optimizer})
    loop(fabric, model, optimizer)
    twin.assert_like(plain, twin.alone(2 * STEPS))
    twin.assert_served(plain, optimizer)


def fabric_at_later_stages():
    for number, stage in enumerate([3, 2, 3], 1):
        fabric, plain = fabric_with(RondelStrategy(shard=stage)), twin.Unwatched()
        model, optimizer = fabric.setup(plain, twin.sgd(plain))
        state, path = {"model": model, "optimizer": optimizer}, twin.saved("stages.ckpt")
        if number > 1:
            fabric.load(path, state)
        loop(fabric, model, optimizer)
        twin.assert_like(plain, twin.alone(number * STEPS))
        twin.assert_sharded(plain, optimizer)
        fabric.save(path, state)


def fabric_in_bfloat16():
    fabric, plain = fabric_with(RondelStrategy(shard=True), precision="bf16-mixed"), Regression()
    loop(fabric, *fabric.setup(plain, twin.sgd(plain)))
    twin.assert_like(plain, twin.alone(), tolerance=0.03)
    assert plain.dtypes == {torch.bfloat16}


def the_manual_runs():
    twin.run_sample("Lightning", module := Module(), module=module)
    twin.assert_only_rank_0_wrote("lightning_logs/*/checkpoints/*.ckpt")
    twin.run_sample("Fabric", Regression())


def each_rank_takes_a_gpu_of_its_own():
    """Only Lightning's count of GPUs is made up, since nothing runs on them."""
    hvd.init()
    rank = hvd.local_rank()
    with (
        mock.patch("lightning.fabric.accelerators.cuda.num_cuda_devices", lambda: 8),
        mock.patch("lightning.pytorch.accelerators.cuda.num_cuda_devices", lambda: 8),
    ):
        for devices, index in (("auto", rank), (1, rank), ([5, 7], [5, 7][rank % 2]), ([3], 3)):
            for kind in (lightning.Trainer, lightning.Fabric):
                made = kind(accelerator="cuda", devices=devices, strategy=RondelStrategy())
                assert made.strategy.root_device == torch.device("cuda", index), (kind, devices)


def conflicts_are_refused():
    with refused("'sharded' is not an option", "shard"):
        RondelStrategy(sharded=True)
    with refused("backward_passes_per_step", "accumulation"):
        RondelStrategy(backward_passes_per_step=2)
    with refused("devices=5", f"has started {hvd.size()}"):
        trainer_with(RondelStrategy(), devices=5)
    with refused("num_nodes=2"):
        fabric_with(RondelStrategy(), num_nodes=2)
    with refused("shard=True", "overlap_forward=True"):
        fit(Module(), RondelStrategy(shard=True, overlap_forward=True))
    with refused("FabricStrategy"):
        fabric_with(type("Derived", (RondelStrategy,), {})())
    with refused("distributed already"):
        fit(Module(distributed), RondelStrategy())
    with refused("differ by rank"):
        hvd.mark_local((module := Module()).model.layers[2])
        fit(module, RondelStrategy())
    with refused("nothing averages it"):
        fit(Module(make_optimizer=lambda _: None), RondelStrategy(shard=True))


def distributed(model):
    return hvd.distribute(model, twin.sgd(model))


def horovods_strategy_may_distribute():
    class HorovodStrategy(lightning.pytorch.strategies.DDPStrategy):
        def configure_ddp(self):
            """As in Lightning 1, the model stays unwrapped."""

    fit(module := Module(distributed), HorovodStrategy(), devices=hvd.size())
    twin.assert_like(module, twin.alone())


def distribute_is_refused():
    name = "Trainer(strategy=rondel.lightning.RondelStrategy())"
    for flags in {"strategy": "auto"}, {"strategy": "ddp", "devices": hvd.size()}:
        with refused(name):  # The call comes after the trainer is made.
            fit(Module(distributed), **flags)
        for is_the_trainers in True, False:
            optimizer = distributed(module := Module())
            if is_the_trainers:
                module.make_optimizer = lambda _, optimizer=optimizer: optimizer
            with refused(name):
                fit(module, **flags)
            assert torch.equal(twin.vector(module), twin.vector(Regression(0)))
            optimizer.close()

    name = "Fabric(strategy=rondel.lightning.RondelStrategy())"
    for flags in {"strategy": "ddp", "devices": hvd.size()}, {"strategy": "auto"}:
        optimizer = distributed(plain := Regression())
        fabric = fabric_with(**flags)
        with refused(name):
            loop(fabric, *fabric.setup(plain, optimizer))
        assert torch.equal(twin.vector(plain), twin.vector(Regression(0)))
        optimizer.close()
        model, optimizer = fabric.setup(plain := Regression(), inner := twin.sgd(plain))
        for either in optimizer, inner:
            with refused(name):
                hvd.distribute(model, either)


if __name__ == "__main__":
    twin.main(globals())

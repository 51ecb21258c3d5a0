"""The cases for `rondel.keras`, on the back end that the environment chooses, or on Keras 2.

Each reference is the same model with a plain optimizer, on all ranks' data.
"""

import copy
import os
import pickle
import subprocess
import sys
import zipfile

import cases
from cases import assert_close, assert_same_bits, case, quick, raises, sample

BACKEND = os.environ["KERAS_BACKEND"]
IS_KERAS_2 = "TF_USE_LEGACY_KERAS" in os.environ
if BACKEND != "torch":
    cases.forbid("torch")

import numpy as np

import rondel.keras as hvd

if IS_KERAS_2:
    import tf_keras as keras
else:
    import keras

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
LAST, SHARE, STEPS = SIZE - 1, 4, 6
X, Y = sample(0, STEPS * SIZE * SHARE, 5), sample(1, STEPS * SIZE * SHARE, 2)
OWN = slice(RANK, None, SIZE)
layers, optimizers = keras.layers, keras.optimizers
numpy = keras.backend.get_value if IS_KERAS_2 else keras.ops.convert_to_numpy


def dense(width):
    """A layer draws its seed when it is made, which is before `network` sets the seeds."""
    return layers.Dense(width, kernel_initializer=keras.initializers.GlorotUniform(seed=1))


def network(*middle, seed=0, is_built=True, dtype=None):
    keras.utils.set_random_seed(seed)
    first = [keras.Input([5])] if is_built else []
    hidden = layers.Dense(8, "tanh", dtype=dtype)
    return keras.Sequential([*first, hidden, *middle, layers.Dense(2, dtype=dtype)])


def fit(model, optimizer, *, is_alone=False, x=X, y=Y, compiling=None, **options):
    if optimizer is not None:
        model.compile(optimizer=optimizer, loss="mse", **(compiling or {}))
    rows, size = (slice(None), SIZE * SHARE) if is_alone else (OWN, SHARE)
    return model.fit(x[rows], y[rows], batch_size=size, shuffle=False, verbose=0, **options)


def assert_alike(model, twin, tolerance=2e-5):
    assert_close(model.get_weights(), twin.get_weights(), tolerance)
    assert_same_bits(model.get_weights())
    assert not np.allclose(np.float32(model.get_weights()[-1]), 0, atol=1e-3), "nothing was learnt"


def like_one_process(make, build=network, tolerance=2e-5, wrapping=None, **options):
    twin, model = build(), build()
    fit(twin, make(), is_alone=True, **options)
    fit(model, hvd.DistributedOptimizer(make(), **(wrapping or {})), **options)
    assert_alike(model, twin, tolerance)
    return model, twin


@quick
def fit_clips_the_average():
    like_one_process(lambda: optimizers.Adam(0.05, global_clipnorm=0.3), wrapping={"groups": 2})


@case
def fit_with_other_options():
    like_one_process(lambda: optimizers.SGD(0.1, 0.9), compiling={"steps_per_execution": 3})
    like_one_process(
        lambda: optimizers.RMSprop(0.01, clipnorm=0.2), compiling={"run_eagerly": True}
    )
    like_one_process(lambda: optimizers.AdamW(0.02, use_ema=True, clipvalue=0.1), epochs=2)
    wrapping = {"compression": hvd.Compression.bf16, "gradient_predivide_factor": 2}
    like_one_process(lambda: optimizers.SGD(0.1), tolerance=0.01, wrapping=wrapping)
    like_one_process(lambda: optimizers.SGD(0.1), lambda: network(dtype="bfloat16"), 0.03)
    if IS_KERAS_2:
        like_one_process(lambda: optimizers.legacy.Adam(0.05, global_clipnorm=0.3))
    else:
        like_one_process(lambda: optimizers.Adam(0.05, gradient_accumulation_steps=2, clipnorm=0.2))
    if BACKEND == "torch":
        like_one_process(lambda: optimizers.SGD(0.1), compiling={"jit_compile": True})


@case
def a_sum_is_the_average_at_a_higher_rate():
    twin, model = network(), network()
    fit(twin, optimizers.SGD(0.02 * SIZE), is_alone=True)
    fit(model, hvd.DistributedOptimizer(optimizers.SGD(0.02), op=hvd.Sum))
    assert_alike(model, twin)


def accumulates(*, averages, around=lambda optimizer: optimizer, **compiling):
    twin, model = network(), network()
    twin.compile(optimizers.SGD(0.1 if averages else 0.3, 0.9), "mse")
    twin.fit(X, Y, batch_size=3 * SIZE * SHARE, shuffle=False, verbose=0)
    optimizer = hvd.DistributedOptimizer(
        around(optimizers.SGD(0.1, 0.9)),
        backward_passes_per_step=3,
        average_aggregated_gradients=averages,
    )
    fit(model, optimizer, compiling=compiling)
    assert_alike(model, twin)


@quick
def passes_accumulate_and_only_the_last_communicates():
    names = cases.names_in_timeline(lambda: accumulates(averages=False))
    assert RANK or names.count("allreduce.gradients, bucket 1") == SIZE * STEPS // 3, names


@case
def passes_are_averaged_also_under_a_loss_scaler():
    accumulates(averages=True, run_eagerly=True)
    accumulates(averages=False, around=keras.mixed_precision.LossScaleOptimizer)


def scale_of(optimizer):
    return float(numpy(optimizer.loss_scale if IS_KERAS_2 else optimizer.dynamic_scale))


@quick
def an_overflow_on_one_rank_skips_the_step_on_all():
    """Under mixed_float16, `compile` puts a loss scaler around the distributed optimizer."""
    spoilt = Y.copy()
    spoilt[2 * SIZE * SHARE + LAST] = np.inf
    scaler = keras.mixed_precision.LossScaleOptimizer
    twin, model = network(), network()
    fit(twin, scaler(optimizers.SGD(0.1, 0.9)), is_alone=True, y=spoilt)
    fit(model, scaler(hvd.DistributedOptimizer(optimizers.SGD(0.1, 0.9))), y=spoilt)
    assert_alike(model, twin)
    assert scale_of(model.optimizer) == scale_of(twin.optimizer) == 2**14


@case
def mixed_float16_with_default_settings():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model, _ = like_one_process(lambda: optimizers.SGD(0.1), tolerance=0.01, y=Y / 8)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert isinstance(model.optimizer, keras.mixed_precision.LossScaleOptimizer)


def custom_step(model, optimizer, x, y, trained=None):
    """`trained` are the weights for which this rank has gradients."""
    weights = model.trainable_variables
    if BACKEND == "jax":
        import jax

        def loss(values):
            return ((model.stateless_call(values, [], x)[0] - y) ** 2).mean()

        optimizer.built or optimizer.build(weights)
        values, state = [w.value for w in weights], [v.value for v in optimizer.variables]
        step = jax.jit(lambda s, v: optimizer.stateless_apply(s, jax.grad(loss)(v), v))
        values, state = step(state, values)
        for variable, value in zip(weights + optimizer.variables, values + state, strict=True):
            variable.assign(value)
        return
    if BACKEND == "torch":
        model.zero_grad()
        ((model(x) - keras.ops.array(y)) ** 2).mean().backward()
        gradients = [weight.value.grad for weight in weights]
    else:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            value = tf.reduce_mean((model(x) - y) ** 2)
        gradients = tape.gradient(value, weights)
    if trained is not None:
        gradients = [g if index in trained else None for index, g in enumerate(gradients)]
    optimizer.apply_gradients(zip(gradients, weights, strict=True))


@quick
def a_custom_loop():
    twin, model = network(), network()
    plain = optimizers.Adam(0.05, clipnorm=0.2)
    distributed = hvd.DistributedOptimizer(optimizers.Adam(0.05, clipnorm=0.2))
    for x, y in zip(np.split(X, 2), np.split(Y, 2), strict=True):
        custom_step(twin, plain, x, y)
        custom_step(model, distributed, x[OWN], y[OWN])
    assert_alike(model, twin)


@case
def a_gradient_that_only_some_ranks_have():
    if BACKEND == "jax":
        return  # JAX gives zeros.
    twin, model, before = network(), network(), network().get_weights()
    custom_step(twin, optimizers.SGD(1.0), X, Y)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0))
    custom_step(model, optimizer, X, Y, trained=[0, 2] if RANK == LAST else [0])
    whole = twin.get_weights()
    expected = [whole[0], before[1], before[2] + (whole[2] - before[2]) / SIZE, before[3]]
    assert_close(model.get_weights(), expected)


@case
def local_layers_keep_their_own_gradients():
    model, alone = network(), network()
    custom_step(alone, optimizers.SGD(1 / SIZE), X[OWN], Y[OWN])
    optimizer = hvd.PartialDistributedOptimizer(optimizers.SGD(1.0), local_layers=model.layers[0])
    custom_step(model, optimizer, X[OWN], Y[OWN])
    assert_close(model.get_weights()[:2], alone.get_weights()[:2])
    custom_step(model, optimizer, X[OWN], Y[OWN])
    assert_same_bits(model.get_weights()[2:])


@quick
def batch_normalization_sees_the_whole_batch():
    twin = network(layers.BatchNormalization())
    model = network(hvd.SyncBatchNormalization())
    fit(twin, optimizers.SGD(0.1), is_alone=True)
    fit(model, hvd.DistributedOptimizer(optimizers.SGD(0.1)))
    assert_alike(model, twin)
    # The ranks' batches may differ in size, lie far from zero, and have a mask.
    values, mask = 1000 + sample(2, SIZE * (SIZE + 1) // 2, 3, 4), sample(3, SIZE**2, 3) > -0.5
    rows, mask = slice(sum(range(RANK + 1)), sum(range(RANK + 2))), mask[: len(values)]
    expected = (values - values[mask].mean(0)) / np.sqrt(values[mask].var(0) + 1e-3)
    normed = hvd.SyncBatchNormalization()(values[rows], training=True, mask=mask[rows])
    assert_close([numpy(normed)[mask[rows]]], [expected[rows][mask[rows]]], 2e-3)


@quick
def callbacks_broadcast_warm_up_and_average():
    def rate_at(step):
        return 0.1 * (1 + min((step + 1) / STEPS, 1) * LAST) / SIZE

    # The reference corrects momentum as Goyal et al. define it: the buffer holds no learning rate.
    twin = network(seed=LAST)
    velocity = [0 * weight for weight in twin.get_weights()]
    batches = list(zip(np.split(X, STEPS), np.split(Y, STEPS), strict=True))
    twin.compile(optimizers.SGD(1.0), "mse")
    for step, (x, y) in enumerate(2 * batches):
        before = twin.get_weights()
        twin.train_on_batch(x, y)
        pairs = zip(velocity, before, twin.get_weights(), strict=True)
        velocity = [0.5 * v + old - new for v, old, new in pairs]
        rate = rate_at(step) if step < STEPS else 0.1 * 0.5
        twin.set_weights([old - rate * v for old, v in zip(before, velocity, strict=True)])

    model, path = network(seed=RANK, is_built=False), f"best-{RANK}.keras"
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(LAST),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=1),
        hvd.callbacks.LearningRateScheduleCallback(0.1, lambda epoch: 0.5, start_epoch=1),
        hvd.callbacks.BestModelCheckpoint("loss", filepath=path),
    ]
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(0.1, 0.5))
    history = fit(model, optimizer, epochs=2, callbacks=callbacks).history
    assert_alike(model, twin)
    assert_same_bits([history["loss"]])
    assert_close([history["lr"]], [[0.1, 0.05]])
    assert os.path.exists(path) == (RANK == 0)


@quick
def a_saved_model_resumes_and_opens_without_rondel():
    twin, model = network(layers.BatchNormalization()), network(hvd.SyncBatchNormalization())
    fit(twin, optimizers.Adam(0.01), is_alone=True, epochs=2)
    fit(model, hvd.DistributedOptimizer(optimizers.Adam(0.01)))
    if RANK == 0:
        model.save("model.keras")
        with zipfile.ZipFile("model.keras") as archive:
            assert b"rondel" not in archive.read("config.json").lower()
    hvd.barrier()
    # Only the root loads, as in Horovod's examples.
    if RANK == 0:
        model = hvd.load_model("model.keras")
    else:
        model = network(hvd.SyncBatchNormalization(), seed=5)
        model.compile(hvd.DistributedOptimizer(optimizers.Adam(0.5)), "mse")
    fit(model, None, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert_alike(model, twin, 1e-4)


@case
def a_process_with_no_rondel_trains_the_saved_model():
    model = network(hvd.SyncBatchNormalization())
    fit(model, hvd.DistributedOptimizer(optimizers.Adam(0.01), backward_passes_per_step=2))
    if RANK == 0:
        model.save("plain.keras")
        if IS_KERAS_2:  # A SavedModel traces the model in training too.
            model.save("saved_model")
        source = (
            f"import sys; sys.modules['rondel'] = None; import {keras.__name__} as keras, numpy\n"
            "model = keras.models.load_model('plain.keras')\n"
            "model.train_on_batch(numpy.ones([4, 5]), numpy.ones([4, 2]))"
        )
        subprocess.run([sys.executable, "-c", source], check=True, timeout=100)


@quick
def weights_that_differ_are_an_error():
    model = network(dense(3), seed=int(RANK == LAST))
    with raises(Exception, "kernel", f"differs between rank 0 and rank {LAST}", "at step 1"):
        fit(model, hvd.DistributedOptimizer(optimizers.SGD(0.1)))


@case
def rates_and_models_that_differ_are_errors():
    with raises(Exception, "the learning rate differs"):
        fit(network(), hvd.DistributedOptimizer(optimizers.SGD(0.1 + RANK)))
    model = network(dense(7 if RANK == LAST else 6))
    with raises(Exception, f"rank {LAST}", "variable 2 float32 [8, 7]", "in_keras.py:"):
        fit(model, hvd.DistributedOptimizer(optimizers.SGD(0.1)))


@quick
def collectives_take_numbers_arrays_and_variables():
    variable = network(seed=RANK).weights[0]
    results = [
        hvd.allreduce(float(RANK)),
        hvd.allreduce(np.float32([RANK]), op=hvd.Max, compression=hvd.Compression.fp16),
        hvd.allgather(np.full(RANK, RANK, np.int32)),
        hvd.broadcast(variable, LAST),
        hvd.reducescatter(np.arange(SIZE, dtype=np.float32), op=hvd.Sum),
    ]
    gathered = [rank for rank in range(SIZE) for _ in range(rank)]
    expected = [LAST / 2, [LAST], gathered, network(seed=LAST).get_weights()[0], [RANK * SIZE]]
    assert_close(list(map(numpy, results)), expected)


@quick
def bad_arguments_are_refused():
    with raises(TypeError, "an optimizer of Keras"):
        hvd.DistributedOptimizer("adam")
    with raises(ValueError, "backward_passes_per_step"):
        hvd.DistributedOptimizer(optimizers.SGD(), backward_passes_per_step=0)
    with raises(ValueError, "Adasum"):
        hvd.DistributedOptimizer(optimizers.SGD(), op=hvd.Adasum)
    with raises(ValueError, "groups"):
        hvd.DistributedOptimizer(optimizers.SGD(), groups=[[1]])
    with raises(ValueError, "built model"):
        hvd.elastic.KerasState(network(is_built=False))
    with raises(RuntimeError, "TensorFlow 1"):
        hvd.broadcast_global_variables(0)


@quick
def a_state_goes_back_to_its_commit_in_the_middle_of_an_accumulation():
    twin, model = network(), network(seed=RANK)
    twin.compile(optimizers.SGD(0.1, 0.9), "mse")
    twin.fit(X, Y, batch_size=2 * SIZE * SHARE, shuffle=False, verbose=0)
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    model.compile(hvd.DistributedOptimizer(optimizers.SGD(0.1, 0.9), **options), "mse")
    state = hvd.elastic.KerasState(model, batch=RANK, epoch=0)
    state.sync()
    half = len(X) // 2
    callbacks = [
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.CommitStateCallback(state, 2),
    ]
    fit(model, None, x=X[:half], y=Y[:half], callbacks=callbacks)
    fit(model, None, x=-X, callbacks=callbacks[:2])
    assert (state.epoch, state.batch) == (2, 0)
    state.restore()
    state.sync()
    assert state.epoch == 1
    fit(model, None, x=X[half:], y=Y[half:])
    assert_alike(model, twin)
    model.set_weights(network(seed=RANK).get_weights())
    with raises(hvd.MismatchError, "nothing has been committed"):
        state.commit()


@case
def a_state_goes_back_to_each_ranks_own_dropout():
    if IS_KERAS_2:
        return
    model = network(layers.Dropout(0.5, seed=RANK), layers.Dropout(0.5))
    model.compile(hvd.DistributedOptimizer(optimizers.SGD(0.1)), "mse")
    state = hvd.elastic.KerasState(model)
    state.sync()
    fit(model, None)
    state.commit()
    ends = []
    for _ in range(2):
        fit(model, None)
        ends.append(model.get_weights())
        state.restore()
        state.sync()
    assert all(map(np.array_equal, *ends))
    seed, _ = model.non_trainable_variables
    assert numpy(seed).tolist() == [RANK, STEPS]


@case
def a_rank_that_has_joined_gets_the_newest_state():
    model = network(dense(9))
    optimizer = hvd.DistributedOptimizer(optimizers.Adam(0.05))
    rows = (2 + RANK) * SIZE * SHARE
    fit(model, optimizer, x=X[:rows], y=Y[:rows])
    assert hvd.join() == LAST
    fit(model, None)
    assert_same_bits(model.get_weights())
    assert int(numpy(optimizer.iterations)) == 2 + LAST + STEPS


@case
def join_sends_statistics_and_passes_too():
    model = network(layers.BatchNormalization())
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(0.1), backward_passes_per_step=2)
    rows = (4 + (RANK == LAST)) * SIZE * SHARE
    fit(model, optimizer, x=X[:rows], y=Y[:rows])
    hvd.join()
    assert_same_bits(model.get_weights())
    fit(model, None)
    assert_same_bits([numpy(variable) for variable in model.trainable_variables])


@case
def copies_and_late_wrapping_still_average():
    def assert_averages(model, optimizer=None):
        twin = network()
        twin.set_weights(model.get_weights())
        fit(twin, optimizers.SGD(0.1), is_alone=True)
        fit(model, optimizer)
        assert_alike(model, twin)

    model = network()
    fit(model, optimizers.SGD(0.1), is_alone=True)
    hvd.DistributedOptimizer(model.optimizer)
    assert_averages(model)
    assert_averages(copy.deepcopy(model))
    model.save(path := f"copied-{RANK}.keras")
    unpickled = pickle.loads(pickle.dumps(model))
    plain = type(model.optimizer).from_config(model.optimizer.get_config())
    (recompiled := network()).compile(plain, "mse")
    for twin in keras.models.load_model(path), copy.deepcopy(unpickled), recompiled, unpickled:
        with raises(ValueError, "no file or pickle holds that"):
            fit(twin, None)
    hvd.DistributedOptimizer(unpickled.optimizer)
    assert_averages(unpickled)
    assert unpickled.optimizer.get_config()["name"].count("_was_distributed") == 1
    fit(recompiled, optimizers.SGD(0.1), is_alone=True)
    scaler = hvd.DistributedOptimizer(keras.mixed_precision.LossScaleOptimizer(optimizers.SGD(0.1)))
    assert_averages(network(), scaler.from_config(scaler.get_config()))
    if not IS_KERAS_2:  # Keras 2 cannot copy an optimizer.
        assert_averages(network(), copy.deepcopy(hvd.DistributedOptimizer(optimizers.SGD(0.1))))
    with raises(ValueError, "optimizer is not distributed"):
        fit(network(), "sgd", callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])


@case
def a_file_from_the_middle_of_an_accumulation_is_whole():
    if IS_KERAS_2:
        return  # Its files hold no accumulators.
    half, twin, model = len(X) // 2, network(), network()
    twin.compile(optimizers.SGD(0.2), "mse")
    twin.fit(X, Y, batch_size=2 * SIZE * SHARE, shuffle=False, verbose=0)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(0.1), backward_passes_per_step=2)
    fit(model, optimizer, x=X[:half], y=Y[:half])
    if RANK == 0:
        model.save("middle.keras")
    hvd.barrier()
    with raises(ValueError, "backward_passes_per_step=2"):
        hvd.load_model("middle.keras")
    model = hvd.load_model("middle.keras", backward_passes_per_step=2)
    fit(model, None, x=X[half:], y=Y[half:])
    assert_alike(model, twin)


@case
def a_state_holds_every_optimizer_of_its_model():
    model = network()
    model.compile(hvd.DistributedOptimizer(optimizers.SGD(0.1)), "mse")
    model.second = optimizers.Adam()
    with raises(ValueError, "optimizer.build"):
        hvd.elastic.KerasState(model)
    model.second.build(model.trainable_variables)
    state = hvd.elastic.KerasState(model)
    fit(model, hvd.DistributedOptimizer(optimizers.Adam(0.1)))
    state.commit()
    fit(model, None)
    model.second.iterations.assign(9)
    state.restore()
    assert [int(numpy(one.iterations)) for one in (model.optimizer, model.second)] == [STEPS, 0]


@case
def frozen_weights_that_differ_are_an_error():
    model = network(dense(3))
    model.layers[1].set_weights([weight + RANK for weight in model.layers[1].get_weights()])
    model.layers[1].trainable = False
    with raises(hvd.MismatchError, "though it is frozen"):
        fit(model, hvd.DistributedOptimizer(optimizers.SGD(0.1)))


@case
def warm_up_ends_at_its_rate_with_several_steps_at_once():
    warm_up = hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=1)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(0.1))
    fit(network(), optimizer, compiling={"steps_per_execution": 3}, callbacks=[warm_up])
    assert_close([numpy(optimizer.learning_rate)], [0.1])


@case
def an_unbuilt_model_gets_the_roots_weights_before_its_first_step():
    class Subclassed(keras.Model):
        def __init__(self, seed):
            super().__init__()
            draw = keras.initializers.GlorotUniform(seed=seed)
            self.parts = [layers.Dense(width, kernel_initializer=draw) for width in (4, 2)]

        def call(self, inputs, training=None):
            return self.parts[1](self.parts[0](inputs))

    class WithItsOwnStep(Subclassed):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    twin, callback = Subclassed(0), hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    fit(twin, optimizers.SGD(0.1), is_alone=True)
    for model in Subclassed(RANK), WithItsOwnStep(RANK):
        fit(model, hvd.DistributedOptimizer(optimizers.SGD(0.1)), callbacks=[callback])
        assert_alike(model, twin)


@case
def an_unbuilt_batch_normalization_survives_its_config():
    model = network(hvd.SyncBatchNormalization(), is_built=False)
    model = keras.Sequential.from_config(model.get_config())
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    fit(model, hvd.DistributedOptimizer(optimizers.SGD(0.1)), callbacks=callbacks)
    assert_same_bits(model.get_weights())


@case
def keras_2_averages_the_gradients_that_it_has_not_computed():
    if not IS_KERAS_2:
        return
    import tensorflow as tf

    pair, optimizer = (
        [tf.Variable(0.0), tf.Variable(0.0)],
        hvd.DistributedOptimizer(optimizers.SGD(1.0)),
    )
    computed = optimizer.compute_gradients(lambda: pair[0] * RANK, pair[:1])
    optimizer.apply_gradients([*computed, (tf.constant(2.0 * RANK), pair[1])])
    assert_close(pair, [-LAST / 2, -LAST])


cases.main()

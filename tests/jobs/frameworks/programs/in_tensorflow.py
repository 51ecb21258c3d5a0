"""The cases for `rondel.tensorflow`. Each reference is plain TensorFlow on all ranks' data."""

import cases
from cases import assert_close, assert_same_bits, quick, raises, sample

cases.forbid("torch")

import itertools
from unittest import mock

import numpy as np
import tensorflow as tf

import rondel.tensorflow as hvd

hvd.init()
tf.get_logger().setLevel("ERROR")
RANK, SIZE = hvd.rank(), hvd.size()
LAST, OWN = SIZE - 1, slice(RANK, None, SIZE)
MODES = (lambda function: function), tf.function
keras = tf.keras


def shares(total):
    return tf.split(total, [len(p) for p in np.array_split(range(total.shape[0]), SIZE)])


# Each collective, with what every rank gets from the stack of all ranks' tensors.
COLLECTIVES = {
    "average": (hvd.allreduce, lambda s: [tf.reduce_mean(s, 0)] * SIZE),
    "grouped": (
        lambda x: tf.add(*hvd.grouped_allreduce([x, x], op=hvd.Sum, postscale_factor=0.25)),
        lambda s: [tf.reduce_sum(s, 0) / 2] * SIZE,
    ),
    "max": (
        lambda x: hvd.allreduce(x, op=hvd.Max, prescale_factor=-2),
        lambda s: [tf.reduce_max(-2 * s, 0)] * SIZE,
    ),
    "product": (
        lambda x: hvd.allreduce(x, op=hvd.Product),
        lambda s: [tf.reduce_prod(s, 0)] * SIZE,
    ),
    "broadcast": (lambda x: hvd.broadcast(x, LAST), lambda s: [s[LAST]] * SIZE),
    "allgather": (
        lambda x: hvd.allgather(x[:RANK]),
        lambda s: [tf.concat([s[r, :r] for r in range(SIZE)], 0)] * SIZE,
    ),
    "reducescatter": (
        lambda x: hvd.reducescatter(x[1:], prescale_factor=3),
        lambda s: shares(3 * tf.reduce_mean(s[:, 1:], 0)),
    ),
    "min_scatter": (
        lambda x: hvd.reducescatter(x, op=hvd.Min),
        lambda s: shares(tf.reduce_min(s, 0)),
    ),
    "alltoall": (hvd.alltoall, lambda s: [tf.reshape(p, [-1, 2]) for p in tf.split(s, SIZE, 1)]),
    "splits": (
        lambda x: hvd.alltoall(x, [RANK] + [1] * LAST)[0],
        lambda s: [
            tf.concat([s[r, r + to - 1 : r + to] if to else s[r, :r] for r in range(SIZE)], 0)
            for to in range(SIZE)
        ],
    ),
}


def differentiate(collective, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        result = collective(x)
        loss = tf.reduce_sum(tf.sin(result * (RANK + 1)))
    return result, tape.gradient(loss, x), x


@quick
def the_first_call_may_come_in_a_later_trace():
    step = tf.function(lambda x, reduces: hvd.allreduce(x) if reduces else x)
    assert [step(tf.constant(float(RANK)), reduces) for reduces in (False, True)] == [
        RANK,
        LAST / 2,
    ]


@quick
def collectives_and_their_gradients():
    everyone = tf.constant(sample(0, SIZE, 2 * SIZE, 2))
    for collective, reference in COLLECTIVES.values():
        with tf.GradientTape() as tape:
            tape.watch(everyone)
            expected = reference(everyone)
            total = sum(tf.reduce_sum(tf.sin(y * (r + 1))) for r, y in enumerate(expected))
        gradient = tf.convert_to_tensor(tape.gradient(total, everyone))[RANK]
        for inner, outer in itertools.product(MODES, MODES):
            results = outer(differentiate)(inner(collective), everyone[RANK])
            assert_close(results, [expected[RANK], gradient, everyone[RANK]], 1e-4)


@quick
def a_call_changes_no_input():
    variable = tf.Variable(tf.fill([50_000], float(RANK)))
    argument = tf.fill([50_000], float(RANK))

    @tf.function
    def step(argument):
        constant, computed = tf.constant(np.full(50_000, RANK, np.float32)), argument * 1.5 / 1.5
        inputs = [variable, argument, constant, computed, computed]
        first = [hvd.allreduce(one, op=hvd.Sum) for one in inputs]
        return first + hvd.grouped_allreduce(inputs, op=hvd.Sum), [one + 0.0 for one in inputs]

    for _ in range(3):
        sums, inputs = step(argument)
        assert set(np.unique(sums)) == {sum(range(SIZE))}
        assert set(np.unique([*inputs, variable, argument])) == {RANK}


@quick
def every_dtype_and_shape_travels():
    dtypes = (
        tf.bfloat16,
        tf.float16,
        tf.float64,
        tf.complex64,
        tf.int8,
        tf.int32,
        tf.uint64,
        tf.bool,
    )
    for mode in MODES:
        own = [tf.cast(tf.fill(s, RANK), d) for d in dtypes for s in ([], [0, 2], [3])]
        for have, mine in zip(mode(hvd.grouped_allreduce)(own, op=hvd.Sum), own, strict=True):
            want = tf.cast(tf.fill(mine.shape, sum(range(SIZE))), mine.dtype)
            assert have.dtype == want.dtype and np.array_equal(have.numpy(), want.numpy())
    unknown = tf.function(hvd.allgather, input_signature=[tf.TensorSpec(None)])
    assert unknown(float(RANK)).numpy().tolist() == list(range(SIZE))
    with raises(TypeError, "string", "broadcast_object"):
        hvd.broadcast("text", 0)


@quick
def many_calls_of_one_shape_never_pair_wrongly():
    zero = tf.Variable(0.0)  # TensorFlow orders a function that reads a variable only by that.

    def one(index, matrix):
        own = tf.fill([64], 100.0 * tf.cast(index, tf.float32) + RANK + zero)
        if (index + RANK) % 3 == 0:
            own += 0 * tf.tanh(matrix @ (matrix + own[0]))[0, :64]
        return hvd.allreduce(own, op=hvd.Sum)[0]

    nested = tf.function(one)

    @tf.function
    def step(matrix):
        results = [(nested if i % 2 else one)(i, matrix) for i in range(12)]
        looped = tf.TensorArray(tf.float32, 12)
        for index in tf.range(12):
            looped = looped.write(index, one(index, matrix))
        return tf.stack(results), looped.stack()

    expected = [100 * index * SIZE + sum(range(SIZE)) for index in range(12)]
    for _ in range(20):
        assert np.array_equal(step(tf.ones([256, 256])), [expected, expected])


@quick
def the_gradients_of_a_function_that_is_called_twice_never_pair_wrongly():
    """Under a tape from outside, TensorFlow runs the two backward functions in any order."""
    inner = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum))

    @tf.function
    def loss(pair, matrix):
        sums = [inner(x) * (index + 1) for index, x in enumerate(pair)]
        sums[RANK % 2] = sums[RANK % 2] @ matrix @ matrix @ matrix
        return sum(map(tf.reduce_sum, sums))

    pair = [tf.Variable(tf.ones([200, 200])) for _ in range(2)]
    for _ in range(40):
        with tf.GradientTape() as tape:
            value = loss(pair, tf.eye(200))
        assert [np.unique(g).tolist() for g in tape.gradient(value, pair)] == [[SIZE], [2 * SIZE]]


@quick
def gradients_go_through_loops_and_have_gradients():
    @tf.function
    def derivatives(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = x
                for _ in tf.range(2):
                    y = hvd.allreduce(y)
                cube = y**3
            first = tape.gradient(cube, x)
        return first, outer.gradient(first, x)

    mean = (SIZE + 1) / 2
    assert_close(derivatives(tf.constant(RANK + 1.0)), [3 * mean**2, 6 * mean])


@quick
def gradient_calls_in_another_order_are_an_error():
    x = tf.Variable([1.0])
    with tf.GradientTape() as tape:
        results = hvd.allreduce(x), hvd.allreduce(2 * x)
    with raises(hvd.MismatchError, "gradient of call"):
        tape.gradient(results[RANK == LAST], x)


@quick
def errors_have_both_classes_and_the_line():
    odd = tf.ones(3 + (RANK == LAST))
    for kind in hvd.MismatchError, tf.errors.FailedPreconditionError:
        with raises(kind, f"rank {LAST}", "float32 [4]", "in_tensorflow.py:"):
            hvd.allreduce(odd)

    @tf.function
    def traced():
        return hvd.allreduce(odd)

    line = f"in_tensorflow.py:{int(cases.line().split(':')[1]) - 2}"
    with raises(tf.errors.OpError, "MismatchError", f"float32 [4]  {line}"):
        traced()
    assert hvd.allreduce(1, op=hvd.Sum) == SIZE


@quick
def xla_and_tensorflow_1_are_refused_by_name():
    with raises(NotImplementedError, "jit_compile=True is not supported"):
        tf.function(
            lambda x: tf.cond(x > 0, lambda: hvd.allreduce(x), lambda: x), jit_compile=True
        )(tf.ones([]))
    model = network()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse", jit_compile=True)
    with raises(NotImplementedError, "jit_compile=True is not supported"):
        model.train_on_batch(X, Y)
    with tf.Graph().as_default(), raises(hvd.RondelError, "TensorFlow 1's sessions"):
        hvd.allreduce(tf.ones(1))
    for refused in (
        lambda: hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer()),
        lambda: hvd.BroadcastGlobalVariablesHook(0),
        lambda: hvd.broadcast_object(1, session=object()),
    ):
        with raises(hvd.RondelError, "TensorFlow 1's sessions"):
            refused()


@quick
def keras_leaves_xla_off_where_it_sees_a_gpu():
    model, gpu = network(), tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    with mock.patch.object(tf.config, "list_physical_devices", lambda *_: [gpu]):
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    assert not model.jit_compile
    model.train_on_batch(X[OWN], Y[OWN])


X, Y = np.random.default_rng(0).integers(0, 9, (4 * SIZE, 3)), sample(1, 4 * SIZE, 2)


def network(seed=0):
    keras.utils.set_random_seed(seed)
    layers = keras.layers.Embedding(9, 4), keras.layers.Flatten(), keras.layers.Dense(2)
    return keras.Sequential([keras.Input([3], dtype="int64"), *layers])


def train(model, optimizer, rows, wrap, mode):
    @mode
    def step(x, y):
        with wrap(tf.GradientTape()) as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return gradients

    for _ in range(4):
        gradients = step(X[rows], Y[rows])
    return gradients


@quick
def a_tape_gives_one_processs_weights_with_slices_too():
    twin = network()
    train(twin, keras.optimizers.SGD(0.1, 0.9), slice(None), lambda tape: tape, tf.function)
    for mode in MODES:
        for densifies in (False, True):
            model = network(RANK)
            mode(lambda model=model: hvd.broadcast_variables(model.weights, 0))()

            def wrap(tape, densifies=densifies):
                return hvd.DistributedGradientTape(tape, sparse_as_dense=densifies, bucket_bytes=8)

            gradients = train(model, keras.optimizers.SGD(0.1, 0.9), OWN, wrap, mode)
            assert isinstance(gradients[0], tf.IndexedSlices) != densifies
            assert_close(model.get_weights(), twin.get_weights())
            assert_same_bits(model.get_weights())


@quick
def a_tape_and_an_optimizer_together_reduce_once():
    twin, model = network(), network()
    train(twin, keras.optimizers.SGD(0.01 * SIZE), slice(None), lambda tape: tape, tf.function)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.01), op=hvd.Sum)
    train(model, optimizer, OWN, lambda t: hvd.DistributedGradientTape(t, op=hvd.Sum), tf.function)
    assert_close(model.get_weights(), twin.get_weights())


@quick
def a_variable_that_only_some_ranks_use():
    variables = {name: tf.Variable(tf.ones([2, 2])) for name in ("all", "dense", "rows", "none")}

    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(variables["all"])
            if RANK == LAST:
                loss += tf.reduce_sum(variables["dense"] + tf.gather(variables["rows"], [1]))
        return hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, variables)

    found = gradients()
    dense = [tf.convert_to_tensor(found[name]) for name in ("all", "dense", "rows")]
    assert_close(dense, [np.full([2, 2], SIZE), np.ones([2, 2]), [[0, 0], [2, 2]]])
    assert found["none"] is None
    with raises(tf.errors.OpError, "MismatchError", "variable 1 with no gradient", f"rank {LAST}"):
        tf.function(gradients)()


@quick
def a_programs_own_compressor_and_a_process_set():
    class Halving:
        @staticmethod
        def compress(tensor):
            return tf.cast(tensor / 2, tf.float16), tensor.dtype

        @staticmethod
        def decompress(tensor, dtype):
            return 2 * tf.cast(tensor, dtype)

    ranks = hvd.add_process_set([0, LAST] if SIZE > 2 else [LAST])
    x = tf.constant(float(RANK))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = x * x
    tape = hvd.DistributedGradientTape(tape, compression=Halving, process_set=ranks)
    assert tape.gradient(y, x) == 2 * (np.mean(ranks.ranks) if ranks.included() else RANK)
    assert hvd.size_op(ranks.process_set_id) == ranks.size()
    assert hvd.process_set_included_op(ranks.process_set_id) == int(ranks.included())
    hvd.remove_process_set(ranks)


@quick
def join_brings_a_tapes_variables_up_to_date():
    variable = tf.Variable(tf.zeros(7))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(variable) * (RANK + 1)
        variable.assign_add(hvd.DistributedGradientTape(tape).gradient(loss, variable))

    for _ in range(RANK + 1):
        step()
    assert hvd.join() == LAST
    assert_close([variable], [np.full(7, sum((first + 1 + SIZE) / 2 for first in range(SIZE)))])


@quick
def a_state_restores_its_variables_in_place():
    variables = [tf.Variable(tf.cast([RANK], dtype)) for dtype in (tf.bfloat16, tf.int64)]
    state = hvd.elastic.TensorFlowState(variables, step=RANK)

    @hvd.elastic.run
    def count(state):
        state.commit()
        variables[0].assign_add([1])
        state.step = 9
        state.restore()
        return [state.step, *(int(variable[0]) for variable in variables)]

    assert count(state) == [0, 0, 0]


cases.main()

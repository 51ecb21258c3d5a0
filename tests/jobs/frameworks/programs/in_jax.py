"""The cases for `rondel.jax`. Each reference is plain JAX or NumPy on all ranks' data."""

import os

import cases
from cases import assert_close, assert_same_bits, case, quick, raises, sample

if "TORCHELASTIC_RUN_ID" not in os.environ:
    cases.forbid("torch")

import jax
import jax.numpy as jnp
import numpy as np
import optax

import rondel
import rondel.jax as hvd

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
LAST = SIZE - 1
leaves = jax.tree.leaves


def stacked(*shape, seed=0):
    return sample(seed, SIZE, *shape)


def own_rows(total):
    return np.array_split(np.asarray(total), SIZE)[RANK]


# Each collective, with what every rank gets from the stack of all ranks' arrays.
COLLECTIVES = {
    "average": (hvd.allreduce, lambda s: [s.mean(0)] * SIZE),
    "scaled": (
        lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=0.25),
        lambda s: [s.sum(0) / 2] * SIZE,
    ),
    "max": (
        lambda x: hvd.allreduce(x, op=hvd.Max, prescale_factor=-2),
        lambda s: [(-2 * s).max(0)] * SIZE,
    ),
    "product": (lambda x: hvd.allreduce(x, op=hvd.Product), lambda s: [s.prod(0)] * SIZE),
    "broadcast": (lambda x: hvd.broadcast(x, LAST), lambda s: [s[LAST]] * SIZE),
    "allgather": (hvd.allgather, lambda s: [s.reshape(-1, 2)] * SIZE),
    "reducescatter": (
        lambda x: hvd.reducescatter(x[1:], prescale_factor=3),
        lambda s: jnp.array_split(3 * s[:, 1:].mean(0), SIZE),
    ),
    "min_scatter": (
        lambda x: hvd.reducescatter(x, op=hvd.Min),
        lambda s: jnp.array_split(s.min(0), SIZE),
    ),
    "alltoall": (hvd.alltoall, lambda s: [p.reshape(-1, 2) for p in jnp.split(s, SIZE, axis=1)]),
}


@quick
def collectives_run_eagerly_and_under_jit():
    everyone = stacked(2 * SIZE, 2)
    expected = [reference(everyone)[RANK] for _, reference in COLLECTIVES.values()]

    def run_all(x):
        return [collective(x) for collective, _ in COLLECTIVES.values()]

    own = jnp.asarray(everyone[RANK])
    assert_close(run_all(own), expected)
    assert_close(jax.jit(run_all)(own), expected)
    assert_close([own], [everyone[RANK]], 0)


@quick
def derivatives_are_those_of_the_sum_of_all_losses():
    everyone = stacked(2 * SIZE, 2)

    def own(x):
        return jnp.stack([jnp.sin(c(x) * (RANK + 1)).sum() for c, _ in COLLECTIVES.values()])

    def whole(stack):
        return sum(
            jnp.sin(result * (rank + 1)).sum()
            for _, reference in COLLECTIVES.values()
            for rank, result in enumerate(reference(stack))
        )

    def derivatives(loss, x, direction):
        return jax.jvp(jax.grad(loss), (x,), (direction,))

    direction = stacked(2 * SIZE, 2, seed=1)
    expected = [one[RANK] for one in jax.jit(lambda: derivatives(whole, everyone, direction))()]
    arguments = lambda x: own(x).sum(), everyone[RANK], direction[RANK]
    assert_close(jax.jit(lambda: derivatives(*arguments))(), expected, 2e-4)


@case
def derivatives_run_eagerly_and_where_only_the_root_has_a_loss():
    everyone = stacked(2 * SIZE, 2)
    for collective, reference in COLLECTIVES.values():

        def loss(x, collective=collective):
            result = collective(x)
            return (result**2).sum() if RANK == 0 else 0.0 * x.sum()

        expected = jax.grad(lambda s, f=reference: (f(s)[0] ** 2).sum())(everyone)[RANK]

        def scanned(x, loss=loss):
            return jax.lax.scan(lambda _, row: (None, loss(row)), None, x[None])[1].sum()

        for run in map(jax.grad, (loss, jax.jit(jax.checkpoint(loss)), scanned)):
            assert_close([run(jnp.asarray(everyone[RANK]))], [expected], 1e-4)


@case
def vmap_batches_every_collective():
    everyone = stacked(2 * SIZE, 2, 3)
    for collective, reference in COLLECTIVES.values():
        expected = np.stack([reference(everyone[..., i])[RANK] for i in range(3)])
        assert_close([jax.jit(jax.vmap(collective, 2))(everyone[RANK])], [expected])
    square = jnp.arange(4.0).reshape(2, 2)
    assert_close([jax.vmap(hvd.allreduce, RANK % 2)(square.T if RANK % 2 else square)], [square])


@quick
def trees_keep_their_structure_and_dtypes():
    def tree_of(rank):
        return {
            "half": [jnp.full(3, rank + 1, jnp.bfloat16), np.full((0, 2), 1, np.float16)],
            "whole": (jnp.arange(4) * rank, None, rank),
            "flag": jnp.array([rank == 0, False]),
            "complex": jnp.complex64(1j * rank),
        }

    expected = jax.tree.map(lambda *all_: sum(all_[1:], all_[0]), *map(tree_of, range(SIZE)))
    for run in (lambda f: f, jax.jit):
        total = run(lambda tree: hvd.allreduce(tree, op=hvd.Sum))(tree_of(RANK))
        assert jax.tree.structure(total) == jax.tree.structure(expected)
        for have, want in zip(leaves(total), map(jnp.asarray, leaves(expected)), strict=True):
            assert have.dtype == want.dtype and np.array_equal(have, want)
    state = hvd.broadcast_parameters({"key": jax.random.key(RANK), "step": RANK}, LAST)
    assert state["key"] == jax.random.key(LAST) and state["step"] == LAST
    assert hvd.allreduce({}) == {}
    ragged = hvd.allgather(jnp.full(RANK, RANK))
    assert ragged.tolist() == [rank for rank in range(SIZE) for _ in range(rank)]


@quick
def many_calls_of_one_shape_never_pair_wrongly():
    """Each rank makes other calls' inputs slow, so that XLA would order its callbacks otherwise."""

    @jax.jit
    def step(matrix):
        results = []
        for index in range(24):
            own = jnp.full((64, 64), 100.0 * index + RANK)
            if (index + RANK) % 3 == 0:
                own += 0 * jnp.tanh(matrix @ (matrix + index))[:64, :64]
            results.append(hvd.allreduce(own, op=hvd.Sum)[0, 0])
        return jnp.stack(results)

    expected = [100 * index * SIZE + sum(range(SIZE)) for index in range(24)]
    for repeat in range(20):
        totals = step(jnp.ones((192, 192)))
        assert rondel.allreduce(np.full((64, 64), repeat, np.float32))[0, 0] == repeat
        assert totals.tolist() == expected


@quick
def calls_run_inside_control_flow():
    everyone = stacked(4, 3)

    def recurrence(rows, mean):
        def body(carry, row):
            step = jax.lax.cond(mean(row.sum()) > 0, mean, lambda x: -mean(x * x), row * carry)
            return jnp.tanh(step), None

        return jax.lax.scan(body, jnp.ones(3), rows)[0].sum()

    def reference(stack):
        return jax.vmap(lambda r: recurrence(r, lambda x: jax.lax.pmean(x, "r")), axis_name="r")(
            stack
        ).sum()

    value, gradient = jax.jit(jax.value_and_grad(lambda r: recurrence(r, hvd.allreduce)))(
        everyone[RANK]
    )
    assert_close(
        [value * SIZE, gradient], [reference(everyone), jax.grad(reference)(everyone)[RANK]]
    )
    count = jax.lax.while_loop(
        lambda n: n < 20, lambda n: hvd.allreduce(n + RANK + 1, op=hvd.Max), jnp.int32(0)
    )
    assert count == -(-20 // SIZE) * SIZE


@quick
def a_compiled_call_makes_no_copy():
    compiled = jax.jit(hvd.allreduce, donate_argnums=0)
    own = jnp.full(1 << 18, RANK, jnp.float32) + 1
    assert "copy(" not in compiled.lower(own).compile().as_text().replace("token[] copy(", "")
    address, mean = own.unsafe_buffer_pointer(), compiled(own)
    assert mean.unsafe_buffer_pointer() == address and set(mean.tolist()) == {(SIZE + 1) / 2}


@quick
def a_mismatch_names_the_ranks_the_leaf_and_the_line():
    tree = {"same": jnp.ones(2), "odd": jnp.ones(3 + (RANK == LAST))}
    words = f"rank {LAST}", "['odd'] float32 [4]", "['odd'] float32 [3]"
    with raises(hvd.MismatchError, *words, "in_jax.py:"):
        hvd.allreduce(tree)
    traced, line = jax.jit(lambda tree: hvd.allreduce(tree)), cases.line()
    with raises(jax.errors.JaxRuntimeError, "MismatchError", *words, line):
        jax.block_until_ready(traced(tree))
    with raises(jax.errors.JaxRuntimeError, "MismatchError", f"rank {LAST}"):
        jax.block_until_ready(jax.jit(hvd.allgather)(tree["odd"]))
    assert hvd.allreduce(1, op=hvd.Sum) == SIZE


@case
def a_deadlock_under_jit_is_an_error():
    step = jax.jit(hvd.broadcast if RANK == LAST else hvd.allreduce)
    with raises(jax.errors.JaxRuntimeError, "MismatchError", "broadcast", "allreduce", "in_jax.py"):
        jax.block_until_ready(step(jnp.ones(3)))
    assert hvd.allreduce(1, op=hvd.Sum) == SIZE


@quick
def bad_arguments_are_refused_before_any_call():
    with raises(TypeError, "['name']", "broadcast_object"):
        hvd.broadcast_parameters({"name": "text"})
    with raises(OverflowError, "int64", "jax_enable_x64"):
        hvd.broadcast(np.int64(2**40))
    with raises(ValueError, "root_rank"):
        jax.jit(lambda x: hvd.broadcast(x, SIZE))(1.0)
    with raises(ValueError, "scalar"):
        hvd.reducescatter(1.0)
    with raises(ValueError, "op is 99"):
        hvd.allreduce(1.0, op=99)
    with raises(ValueError, "equally"):
        jax.jit(hvd.alltoall)(jnp.ones(SIZE + 1))
    with raises(RuntimeError, "Adasum has no derivative"):
        jax.grad(lambda x: hvd.allreduce(x, op=hvd.Adasum))(1.0)
    with raises(TypeError, "optax transformation"):
        hvd.DistributedOptimizer(optax.adam)
    with raises(TypeError, "compression"):
        hvd.DistributedOptimizer(optax.sgd(1.0), compression="fp16")


def first_weights(dtype=jnp.float32, seed=0):
    shapes = {"w1": (5, 8), "b1": (8,), "w2": (8, 2)}
    return {k: jnp.asarray(sample([seed, len(s), *s], *s), dtype) for k, s in shapes.items()}


def loss_of(params, batch):
    hidden = jnp.tanh(batch[:, :5].astype(params["w1"].dtype) @ params["w1"] + params["b1"])
    return ((hidden @ params["w2"] - batch[:, 5:]) ** 2).mean()


def train(optimizer, rows, *, dtype=jnp.float32, run=jax.jit, extra=lambda *_: {}, steps=6):
    @run
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss_of)(params, batch)
        updates, state = optimizer.update(grads, state, params, **extra(value, grads, batch))
        return optax.apply_updates(params, updates), state

    params = first_weights(dtype)
    state = optimizer.init(params)
    for seed in range(steps):
        params, state = step(params, state, sample(seed, 4 * SIZE, 7)[rows])
    return leaves(params)


def like_one_process(transformation, tolerance=1e-5, wrapping=None, **options):
    wrapped = hvd.DistributedOptimizer(transformation, **(wrapping or {}))
    weights = train(wrapped, slice(RANK, None, SIZE), **options)
    assert_close(weights, train(transformation, slice(None), **options), tolerance)
    assert_same_bits(weights)
    assert not np.allclose(np.asarray(weights[0], float), leaves(first_weights())[0], atol=1e-2)
    return weights


CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.05))


@quick
def training_gives_one_processs_weights():
    like_one_process(CLIPPED, wrapping={"bucket_bytes": 40})
    like_one_process(optax.MultiSteps(optax.sgd(0.1, 0.9), 2))


@quick
def a_line_search_sees_the_whole_batch():
    def extra(value, grads, batch):
        return {"value": value, "grad": grads, "value_fn": lambda params: loss_of(params, batch)}

    like_one_process(optax.lbfgs(), 2e-3, extra=extra, steps=3)


@case
def other_transformations_and_eager_steps():
    like_one_process(CLIPPED, run=lambda step: step)
    like_one_process(optax.apply_if_finite(optax.lamb(0.05), 3))
    like_one_process(optax.inject_hyperparams(optax.adam)(0.05))
    like_one_process(optax.polyak_sgd(0.5), extra=lambda value, *_: {"value": value})
    search = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5, store_grad=True))
    like_one_process(
        search,
        1e-4,
        extra=lambda v, g, b: {"value": v, "grad": g, "value_fn": lambda p: loss_of(p, b)},
    )


@quick
def sixteen_bits():
    like_one_process(optax.sgd(0.1), 0.05, dtype=jnp.bfloat16)
    for compression, dtype in (hvd.Compression.fp16, "float16"), (hvd.Compression.bf16, "bfloat16"):
        optimizer = hvd.DistributedOptimizer(optax.identity(), compression=compression)
        everyone = stacked(100)
        mean, _ = optimizer.update(jnp.asarray(everyone[RANK]), optimizer.init(0.0))
        assert mean.dtype == jnp.float32 and np.array_equal(mean.astype(dtype), mean)
        assert_close([mean], [everyone.mean(0)], 0.02)


@quick
def replicas_that_differ_are_an_error():
    def step(optimizer, params, *, passes_params=True):
        grads = jax.tree.map(jnp.ones_like, params)
        update = jax.jit(lambda g, s, p: optimizer.update(g, s, p if passes_params else None))
        return jax.block_until_ready(update(grads, optimizer.init(params), params))

    odd, sgd = {"apart": jnp.full(3, float(RANK == LAST))}, optax.sgd(0.1)
    who = f"['apart'] differs between rank 0 and rank {LAST}"
    for _ in range(2):  # The check begins again with each optimizer, and after each error.
        optimizer = hvd.DistributedOptimizer(sgd)
        for _ in range(2):
            with raises(jax.errors.JaxRuntimeError, who, "at step 1", "broadcast_parameters"):
                step(optimizer, odd)
        for _ in range(2):
            step(optimizer, hvd.broadcast_parameters(odd))
    with raises(jax.errors.JaxRuntimeError, who, "as init() got it"):
        step(hvd.DistributedOptimizer(sgd), odd, passes_params=False)
    with raises(jax.errors.JaxRuntimeError, "updates['rate'] differs", "learning rate"):
        rated = hvd.DistributedOptimizer(optax.sgd(0.1 + RANK))
        step(rated, {"rate": jnp.ones(3)}, passes_params=False)


@case
def a_step_may_be_traced_again_on_one_rank():
    def step(params, batch):
        optimizer = hvd.DistributedOptimizer(optax.sgd(0.1))
        updates, _ = optimizer.update(
            jax.grad(loss_of)(params, batch), optimizer.init(params), params
        )
        return optax.apply_updates(params, updates)

    params, compiled = first_weights(), jax.jit(step)
    for seed in range(6):
        params = compiled(params, sample([seed, RANK], 4 + seed * (RANK == 0), 7))
    assert_same_bits(leaves(params))


@case
def a_process_set_trains_apart():
    pair = hvd.add_process_set([0, LAST]) if SIZE > 2 else hvd.add_process_set([LAST])
    optimizer = hvd.DistributedOptimizer(optax.identity(), process_set=pair)
    mean, _ = jax.jit(optimizer.update)(jnp.float32(RANK), ())
    assert mean == (np.mean(pair.ranks) if pair.included() else RANK)
    hvd.remove_process_set(pair)


@quick
def the_timeline_shows_the_buckets():
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.1), bucket_bytes=40)
    names = cases.names_in_timeline(lambda: train(optimizer, slice(RANK, None, SIZE)))
    for number in (1, 2, 3):
        assert RANK or names.count(f"allreduce.gradients, bucket {number}") == 6 * SIZE, names


@quick
def the_sampler_needs_no_torch():
    sampler = hvd.ShardSampler(range(10), seed=3)
    assert sorted(index for own in cases.gather(list(sampler)) for index in own) == list(range(10))


cases.main()

"""Steps and collectives that are captured in CUDA graphs, and replayed."""

import contextlib
import gc

import pytest
import standin
import torch
from harness import data, peers
from harness.layouts import GPUS
from harness.training import FEATURES, ROWS, WHOLE, network, sgd
from standin import posing
from torch import nn

import rondel.torch as hvd

pytestmark = [
    pytest.mark.layouts(GPUS[0]),
    pytest.mark.several_ranks,
    pytest.mark.gpu("standin", "cuda"),
]

WARM_UP = 3
REFUSED = "cannot be captured in a CUDA graph"


@pytest.fixture(autouse=True)
def over_nccl(layout, request):
    if (layout.transport == "nccl") == ("staging" in request.node.originalname):
        pytest.skip("this case is for another transport")
    hvd.allreduce(torch.ones(1))
    yield
    gc.collect(0)


@contextlib.contextmanager
def warming_up():
    """As torch asks, the steps before a capture run on a side stream."""
    if not torch.cuda.is_available():
        yield
        return
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    torch.cuda.current_stream().wait_stream(side)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def with_replays(run, optimizer, passes, rest=None):
    """Trains with `passes(inputs, targets)`, which the ranks capture, and then `rest()`."""
    static = [tensor.clone() for tensor in run.batch(0)]
    graph = None
    for index in range(WARM_UP + 4):
        for tensor, values in zip(static, run.batch(index), strict=True):
            tensor.copy_(values)
        if graph is None:
            optimizer.zero_grad()
        if index == WARM_UP and run.distributed:
            graph, _ = captured(lambda: passes(*static))
        with contextlib.nullcontext() if graph else warming_up():
            graph.replay() if graph else passes(*static)
            if rest is not None:
                rest()


@pytest.mark.parametrize("width", [16, 400], ids=["small", "large"])
def test_a_whole_step(like_one_process, width):
    def train(run):
        model = network(width)
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=1000)

        def step(inputs, targets):
            nn.functional.mse_loss(model(inputs), targets).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        with_replays(run, optimizer, step)
        run.steps(model, optimizer)  # and ordinary steps go on
        return model

    like_one_process(train, shards=WHOLE)


def test_ranks_agree_only_at_the_capture(run, counted):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()), shard=True)
    inputs, targets = run.batch(0)

    def step():
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    with warming_up():
        for _ in range(WARM_UP):
            step()
    before = model[0].weight.clone()
    with counted() as at_capture:
        graph, _ = captured(step)
    assert torch.equal(model[0].weight, before)
    with counted() as at_replay:
        graph.replay()
    assert not torch.equal(model[0].weight, before)
    assert (at_capture["exchanges"], at_replay["exchanges"]) == (2, 0)
    peers.assert_same_bits(*model.parameters())


def test_a_step_with_unequal_shares_accumulation_and_batch_norm(like_one_process, rank):
    def train(run):
        norm = hvd.SyncBatchNorm if run.distributed else nn.BatchNorm1d
        model = nn.Sequential(network(), norm(FEATURES)).double()
        optimizer = run.wrap(model, sgd(model.parameters()))
        used = torch.cat([torch.arange(ROWS) <= rank % ROWS for rank in run.ranks]).double()

        def total(inputs, targets):
            return ((model(inputs) - targets).square().sum(1) * used).sum()

        def step(inputs, targets):
            if run.distributed:
                with optimizer.no_sync():
                    hvd.weighted_loss(total(inputs, targets), used.sum()).backward()
                hvd.weighted_loss(total(targets, inputs), used.sum()).backward()
            else:
                ((total(inputs, targets) + total(targets, inputs)) / (2 * used.sum())).backward()
            optimizer.step()

        with_replays(run, optimizer, step)
        return model

    like_one_process(train, tolerance=1e-9, shards=WHOLE)


@pytest.mark.parametrize("wait", ["backward", "step"])
def test_the_step_may_follow_each_replay(like_one_process, restart, wait):
    restart(RONDEL_WAIT=wait)

    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))

        def step():
            if run.distributed:
                optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        def passes(inputs, targets):
            nn.functional.mse_loss(model(inputs), targets).backward()

        with_replays(run, optimizer, passes, step)
        return model

    like_one_process(train, shards=WHOLE)


def test_weighted_loss_adds_to_no_replays_gradients(run):
    model, inputs = network(), run.batch(0)[0]
    optimizer = run.wrap(model, sgd(model.parameters(), lr=0))

    def one_pass():
        hvd.weighted_loss(model(inputs).sum(), ROWS).backward()

    with warming_up():
        one_pass()
    expected = model[0].weight.grad.clone()
    optimizer.zero_grad()
    graph, _ = captured(one_pass)
    for _ in range(2):
        graph.replay()
        with pytest.raises(ValueError, match="cannot add to gradients that a CUDA graph has made"):
            one_pass()
        optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    one_pass()
    torch.testing.assert_close(model[0].weight.grad, expected)


@pytest.mark.gpu("standin")
def test_training_goes_on_after_a_capture_that_has_raised(like_one_process):
    def fail(gradient):
        raise MemoryError

    def train(run):
        model, (inputs, _) = network(width=40), run.batch(0)
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=1000)
        run.steps(model, optimizer)
        optimizer.zero_grad()
        if run.distributed:
            with model[0].weight.register_hook(fail), pytest.raises(MemoryError):
                captured(lambda: model(inputs).sum().backward())
        run.steps(model, optimizer)
        return model

    like_one_process(train, shards=WHOLE)


def test_gradients_that_no_replay_has_reduced_are_reduced_in_the_step(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))

        def passes(inputs, targets):
            nn.functional.mse_loss(model(inputs), targets).backward()

        with_replays(run, optimizer, passes, optimizer.step)
        parameters = list(model.parameters())
        own = torch.autograd.grad(run.loss(model, 9), parameters)
        for parameter, gradient in zip(parameters, own, strict=True):
            parameter.grad.data.copy_(gradient)
        optimizer.step()

        def local_passes(inputs, targets):
            with run.no_sync(optimizer):
                passes(inputs, targets)

        with_replays(run, optimizer, local_passes, optimizer.step)
        return model

    like_one_process(train, shards=WHOLE)


def test_collectives(device, rank, size):
    def all_of_them(own):
        handle = hvd.allreduce_async(own, op=hvd.Sum, algorithm="ring", name="first")
        return {
            "grouped": torch.cat(hvd.grouped_allreduce([own, own[:2] * 2], op=hvd.Max)),
            "compressed": hvd.allreduce(own, op=hvd.Sum, compression=hvd.Compression.bf16),
            "ring": hvd.synchronize(handle),
            "broadcast": hvd.broadcast(own, size - 1),
            "allgather": hvd.allgather(own[: rank + 1]),
            "reducescatter": hvd.reducescatter(own, op=hvd.Sum),
            "alltoall": hvd.alltoall(own),
        }

    static = torch.zeros(2 * size, 5)
    with warming_up():
        all_of_them(static)
    graph, results = captured(lambda: all_of_them(static))
    for seed in range(3):
        inputs = [data.sample(r, (2 * size, 5), seed=seed).mul(8).round() for r in range(size)]
        static.copy_(inputs[rank])
        graph.replay()
        total, most = torch.stack(inputs).sum(0), torch.stack(inputs).amax(0)
        own_rows = slice(2 * rank, 2 * rank + 2)
        expected = {
            "grouped": torch.cat([most, most[:2] * 2]),
            "compressed": total,
            "ring": total,
            "broadcast": inputs[-1],
            "allgather": torch.cat([each[: r + 1] for r, each in enumerate(inputs)]),
            "reducescatter": total[own_rows],
            "alltoall": torch.cat([each[own_rows] for each in inputs]),
        }
        torch.testing.assert_close(results, expected, rtol=0, atol=0, check_device=False)


def test_a_replay_cannot_overtake_an_earlier_call(rank, size):
    static, other = torch.zeros(5), torch.zeros(5)
    graph, _ = captured(lambda: hvd.allreduce_(static, op=hvd.Sum))
    for _ in range(10):
        static.fill_(rank)
        handle = hvd.allreduce_async_(other.fill_(100), op=hvd.Sum)
        graph.replay()
        hvd.synchronize(handle)
        assert (static.tolist(), other.tolist()) == ([sum(range(size))] * 5, [100 * size] * 5)


@pytest.mark.gpu("standin")
def test_a_new_graph_takes_the_memory_of_a_destroyed_one():
    tensors, gpu = [torch.ones(3), torch.ones(4)], standin.calls()
    allocations = []
    for _ in range(3):
        graph, _ = captured(lambda: hvd.grouped_allreduce_(tensors))
        graph.replay()
        graph.reset()
        hvd.barrier()
        allocations.append(gpu.count(b"allocations"))
        torch.testing.assert_close(tensors[0], torch.ones(3))
        peers.wait_until(lambda: False, 0.3)  # Rondel looks for destroyed graphs now and then
    assert len(set(allocations)) == 1


def test_shutdown_leaves_a_living_graph_working(restart, rank, size):
    static = torch.zeros(5)
    graph, _ = captured(lambda: hvd.allreduce_(static, op=hvd.Sum))
    restart()
    static.fill_(rank)
    graph.replay()
    assert static.tolist() == hvd.allreduce(torch.full((5,), rank), op=hvd.Sum).tolist()


def test_a_capture_on_some_ranks_only_is_a_mismatch(rank):
    tensor = torch.ones(3)
    with pytest.raises(
        hvd.MismatchError, match=r"(?s)rank 0 .* captured.* not captured.*same step"
    ):
        hvd.allreduce_(tensor) if rank else captured(lambda: hvd.allreduce_(tensor))


def test_a_rank_that_has_joined_cannot_stand_in_for_a_capture(rank):
    tensor = torch.ones(3)
    if rank:
        with pytest.raises(hvd.MismatchError, match=r"(?s)rank 0 called join.*being captured"):
            captured(lambda: hvd.allreduce_(tensor))
    hvd.join()


def test_calls_that_need_the_host_are_refused_by_name(added):
    tensor = torch.ones(3)
    with pytest.raises(ValueError, match=rf'allreduce "x" at test_gpu_graphs.*{REFUSED}: Adasum'):
        captured(lambda: hvd.allreduce_(tensor, name="x", op=hvd.Adasum))
    sparse = tensor.to_sparse()
    with pytest.raises(ValueError, match=f"a sparse allreduce {REFUSED}"):
        captured(lambda: hvd.sparse_allreduce_async(sparse, "x", hvd.Sum))
    pair = added([0, 1])
    if pair.included() and pair is not hvd.global_process_set:
        with pytest.raises(ValueError, match=rf"{REFUSED}.*once before the capture"):
            captured(lambda: hvd.allreduce_(tensor, process_set=pair))
    assert hvd.allreduce(tensor).tolist() == [1] * 3


def test_a_call_is_synchronized_on_its_own_side_of_the_capture():
    handle = hvd.allreduce_async(torch.ones(3))
    with pytest.raises(ValueError, match="began before the capture"):
        captured(lambda: hvd.synchronize(handle))

    def two_calls():
        first = hvd.allreduce_async(torch.ones(3))
        hvd.allreduce(torch.ones(3))
        return first

    _, handle = captured(two_calls)
    with pytest.raises(ValueError, match="synchronize it before that capture ends"):
        hvd.synchronize(handle)


@pytest.mark.layouts(GPUS[1])
def test_staging_is_refused():
    tensor = torch.ones(3)
    with pytest.raises(ValueError, match=f"{REFUSED}: its data goes through host memory"):
        captured(lambda: hvd.allreduce_(tensor))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"op": hvd.Sum}, "op=Average"),
        ({"op": hvd.Max}, "op=Average"),
        ({"op": hvd.Adasum}, "op=Adasum"),
        ({"compression": hvd.Compression.power_sgd(2)}, "its compression"),
        ({"monitor": hvd.GradientMonitor(ROWS)}, "its monitor"),
        ({"overlap_forward": True}, "overlap_forward"),
        ({"averaging": hvd.Averaging.local_sgd(2)}, "averaging="),
        ({"master_weights": True}, "the master weights"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
@pytest.mark.gpu("standin")  # a real capture that raises in backward may leave its streams unjoined
def test_options_that_need_the_host_are_refused_by_name(run, options, reason):
    model, inputs = network(dtype=torch.bfloat16), torch.ones(2, FEATURES, dtype=torch.bfloat16)
    optimizer = run.wrap(model, sgd(model.parameters()), **options)

    def step():
        model(inputs).sum().backward()
        optimizer.step()

    with pytest.raises(ValueError, match=f"optimizer \\d+ {REFUSED}: .*{reason}"):
        captured(step)


@pytest.mark.gpu("standin")
def test_models_that_need_the_host_are_refused_by_name(run):
    model, inputs = network(), run.batch(0)[0]
    posing.place(model[2].bias, -1)
    run.wrap(model, sgd(model.parameters()))
    with pytest.raises(ValueError, match=rf"{REFUSED}: 2\.bias is on the CPU"):
        captured(lambda: model(inputs).sum().backward())

    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    run.steps(model, optimizer, [0])
    with pytest.raises(ValueError, match=rf"weighted_loss that adds to earlier.*{REFUSED}"):
        captured(lambda: hvd.weighted_loss(model(inputs).sum(), ROWS).backward())


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "aot_eager"},
        pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.thorough),
    ],
    ids=["traced", "reduce_overhead"],
)
def test_a_compiled_step(like_one_process, options):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))

        def step(inputs, targets):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            if run.distributed:
                loss = hvd.weighted_loss(loss * ROWS, ROWS)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            if run.distributed:
                hvd.allreduce(loss.detach()[None], name="loss")
                hvd.synchronize(hvd.allreduce_async_(hvd.allreduce_(loss.detach()[None] * 2)))

        torch.compiler.reset()
        step = torch.compile(step, **options) if run.distributed else step
        for index in range(8):
            torch.compiler.cudagraph_mark_step_begin()
            with torch.compiler.set_stance("fail_on_recompile" if index > 3 else "default"):
                step(*run.batch(index))
        return model

    like_one_process(train, shards=WHOLE)

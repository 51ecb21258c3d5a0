"""The native core. Memory is passed by address, and `owners` keep it alive while it is in use."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

DOORBELL_BYTES: int
OLDEST_NCCL: int
"""The oldest version that Rondel supports, numbered as by `ncclGetVersion`."""

class Kind(enum.Enum):
    ALLREDUCE = ...
    ALLGATHER = ...
    BROADCAST = ...
    REDUCESCATTER = ...
    ALLTOALL = ...
    REDUCE = ...
    GATHER = ...
    SCATTER = ...
    TRANSFER = ...
    BARRIER = ...
    JOIN = ...

class CollectiveSpec:
    """The options of a call. A combination that has no meaning raises `ValueError`."""

    def __init__(
        self,
        kind: Kind,
        dtype: str = "",
        item_bytes: int = 1,
        op: int = 1,
        prescale: float = 1.0,
        postscale: float = 1.0,
        algorithm: str = "auto",
        wire: str = "",
        *,
        root: int = 0,
        despite_join: bool = False,
        gives_zeros: bool = False,
        equal_rows: bool = False,
        in_order: bool = False,
    ) -> None: ...

class Manifest:
    """The entries that ranks must agree on in a call on many tensors, and each tensor's bytes."""

    def __init__(self, entries: Sequence[str], sizes: Sequence[int], /) -> None: ...

class SharedMemory:
    """New shared memory or, if `address` is given, a mapping of another process's."""

    def __init__(self, bytes: int, address: str | None = None) -> None: ...
    @property
    def address(self) -> str: ...
    def close_file(self) -> None:
        """Free the descriptor, once the other processes have mapped the memory."""

class Network:
    """The core reaches ranks on other hosts through this: see csrc/transport/network.hpp."""

def mpi_network(
    module_path: str, handle_bytes: int, handles: dict[str, int], comm: int, any_source: int, /
) -> Network: ...

MOST_FRAME_BYTES: int

class Listener:
    def __init__(self, address: str, port: int, /):
        """Listen at the numeric address, or raise `OSError`. Port 0 picks a free port."""
    @property
    def port(self) -> int: ...

class Mesh:
    """This process's TCP connections to the other ranks: see csrc/transport/tcp/mesh.hpp."""

    def __init__(self, secret: bytes, rank: int, ranks: int, listener: Listener | None):
        """The mesh takes the listener over. Without one, it only dials."""
    @property
    def port(self) -> int: ...
    def introduce(self, peer: int, hostname: str, address: str, port: int, /) -> None: ...
    def post(self, peer: int, channel: int, tag: int, data: Any, /) -> None:
        """Send a copy of at most `MOST_FRAME_BYTES`, without waiting."""
    def take(
        self, peer: int | None, channel: int, tag: int, seconds: float = 0.0
    ) -> tuple[int, bytes] | None:
        """Return a message with its sender, or None if none comes in time."""
    def flush(self, seconds: float, /) -> None: ...
    def check(self, ranks: Sequence[int], /) -> None:
        """Raise `PeerError` if one of these ranks is lost."""
    def rest(self, *, is_resting: bool) -> None: ...
    def abort(self, status: int, /) -> None: ...
    def abort_at_sudden_exits(self) -> None:
        """End the other ranks too, if a `Timer` or a stuck GPU ends this one."""
    def close(self) -> None: ...
    def network(
        self, channel: int, ranks: Sequence[int], world: Sequence[int], flows: int, /
    ) -> Network: ...

def probe(secret: bytes, rank: int, address: str, port: int, seconds: float, /) -> str:
    """Return what keeps this process from that rank's mesh, or an empty string."""

def socket_statistics() -> dict[str, int]:
    """Count the meshes' sockets, `open` and ever `opened`, and their `control_bytes`."""

def parse_frames(pieces: Sequence[bytes], ranks: int, /) -> list[bytes]:
    """Cut a control connection's stream into frames, for the fuzzer."""

class Stream:
    def stream(self, address: int, *, guards_memory: bool) -> Stream:
        """Return another stream of the same GPU."""
    @property
    def capture(self) -> int | None:
        """CUDA's number for the graph into which the stream is being captured."""
    def wait_for(self, other: int, /) -> None:
        """Order this stream after all that is queued on another."""
    def synchronize(self) -> None: ...
    def download(self, to: int, source: int, bytes: int, /) -> None:
        """Queue a copy from the GPU's memory into the host's."""

class Gpu:
    """`driver`, `nvrtc` and `nccl` are paths. Where `nccl` is empty, `nccl_problem` says why."""

    def __init__(
        self, ordinal: int, driver: str, nvrtc: str, transport: str, nccl: str, nccl_problem: str
    ) -> None: ...
    @property
    def nccl_version(self) -> str:
        """The version of NCCL, which is empty if NCCL could not be loaded."""
    def finish_replays(self) -> None:
        """Wait for the whole GPU, if a graph that can still be replayed holds a collective."""
    def stream(self, address: int, *, guards_memory: bool) -> Stream:
        """Wrap a CUDA stream. `guards_memory` promises that the caller's allocator will not reuse
        memory before the stream is done with it. Otherwise the core keeps `owners` until then.
        """

class Handle:
    def wait(self, stream: Stream | None = None) -> None:
        """Block until done: on a GPU, until the work is queued. `stream` waits for the rest."""
    def block(self, limit: float, /) -> None:
        """Only block until done. After so many seconds, raise `StallError` but leave it running."""
    @property
    def source(self) -> int:
        """The rank that a `receive_from_any` has chosen."""
    @property
    def done(self) -> bool: ...
    @property
    def over(self) -> bool:
        """The operation is done, and on a GPU it has run and is not only queued."""
    @property
    def rows(self) -> list[int]:
        """The number of rows that each rank gave to this one, in a call that moves rows."""
    @property
    def last_to_join(self) -> int: ...
    @property
    def absent(self) -> int:
        """The number of ranks that had joined, and that an average has left out."""
    @property
    def flags(self) -> bytes:
        """The OR of the flags that all ranks passed to `start_many`, padded with zeros."""
    def extend(self) -> None:
        """Make the result include what has been queued on the stream since `wait`."""
    def copy_result(self, address: int, /) -> None:
        """Copy the received rows to `address`, if the output that was passed had the wrong size."""

class Group:
    def start(
        self,
        spec: CollectiveSpec,
        name: str | None,
        shape: Sequence[int],
        input: int,
        output: int,
        owners: object,
        *,
        wait: bool,
        stream: Stream | None = None,
        splits: Sequence[int] | None = None,
        room: int | None = None,
    ) -> Handle:
        """Start a call on one tensor. `name` may be a `Label`.

        An alltoall, a gather and a scatter have `splits`. `room` is the output's number of rows.
        """
    def leave(self, how: str, exit_status: int = 0) -> Handle:
        """Leave the group. Both arguments go into the error of a rank that waits for this one."""
    def start_many(
        self,
        spec: CollectiveSpec,
        name: str | None,
        manifest: Manifest,
        addresses: Sequence[int],
        owners: object,
        step: int = -1,
        flags: bytes = b"",
        stream: Stream | None = None,
        shares: Sequence[int] = (),
        results: Sequence[int] = (),
    ) -> Handle:
        """Start an allreduce, broadcast, allgather or reduce-scatter of many tensors, in place.

        In the last two, the tensors are in the order of their owners, who have `shares` bytes each.
        A reduce-scatter spoils the other ranks' shares. A tensor's result goes elsewhere if its
        entry in `results` is an address, and not 0.
        """

def receive_from_any(
    senders: Sequence[tuple[Group, CollectiveSpec, str]],
    name: str,
    shape: Sequence[int],
    address: int,
    owners: object,
    stream: Stream | None,
) -> Handle:
    """Each sender is its pair, and the spec and name that a receive from it would have."""

def set_profiler(record: Callable[..., Any] | None) -> None:
    """Put each call and each wait in `with record(name, (), fields)`, or with `None` stop that.

    `record` must be native, and its errors are ignored.
    """

def is_calling_thread() -> bool:
    """Return whether this thread has made a call or waited for one, other than in background."""

def count_this_thread() -> None:
    """Count this thread among those that make calls, before it has made one."""

def work_in_background() -> None:
    """Say that this thread waits only on the program's behalf, and so is in no deadlock."""

def start_host_pool(library: str, drops_pages: bool, /) -> bool:
    """Serve this library's large blocks from a pool of pages. Return whether that is possible."""

def stop_host_pool() -> None: ...
def count_step_in_host_pool() -> None:
    """Let the pool shrink to what the last steps have needed."""

def host_pool_bytes() -> tuple[int, int]:
    """Return the bytes in use, and those that are mapped."""

class ArrayReader:
    """Reads arrays of exactly these types: torch's through `exchange`, and NumPy's as buffers."""

    def __init__(
        self,
        *,
        types: list[type],
        exchange: object,
        empty_like: Callable[[Any], Any],
        empty: Callable[[Any, Any], Any],
        stream_of: Callable[[Any], Stream | None],
    ) -> None: ...

class Shortcut:
    """The native path of one kind of call: see `_collectives/shortcuts.py`."""

    def __init__(
        self,
        kind: Kind,
        *,
        in_place: bool,
        waits: bool,
        readers: Sequence[ArrayReader],
        plan: Callable[[Any, Any, Any, bool], CollectiveSpec | None],
        calls: object,
        refuse_rows: Callable,
    ) -> None: ...
    def run_flat(
        self,
        group: Group,
        tensor: Any,
        option: Any,
        algorithm: str | None,
        limit: float,
        lane: Any,
        /,
    ) -> bool:
        """Make the call on the tensor as one row of elements, or do nothing and return `False`.

        A call on a GPU that outlasts the limit is given to `lane.adopt(handle, tensor)`.
        """
    def before(
        self,
        general: Callable,
        defaults: dict[str, Any],
        positional: int,
        worlds: dict[str, Any],
        process_set_type: type,
        /,
    ) -> Callable:
        """Return a function that tries the shortcut in `worlds["active"]`, and then `general`."""

def before_synchronize(general: Callable, results: dict[int, Any], /) -> Callable:
    """Return a function that takes a handle's result from `results`, or else calls `general`."""

def window_bytes(ranks: int, slice_bytes: int, /) -> int: ...
def open_window(
    engine: Engine, memory: SharedMemory, id: int, own: int, ranks: int, bytes: int, /
) -> Any:
    """Return this rank's slice as a NumPy array of bytes. Dropping that frees its pages."""

def serve_sums(
    rank: int, hosts: Sequence[int], servers: int, network: Network, threads: int, /
) -> None:
    """Work as a summation server until the world leaves. `hosts` is for the world's ranks."""

ASSUMED_COSTS: tuple[tuple[float, float, float], tuple[float, float, float]]
"""The latency, the gap and the time for a byte, within a host and between hosts, in seconds."""

class Engine:
    def __init__(
        self, doorbells: SharedMemory, own_doorbell: int, *, may_spin: bool, threads: int = 1
    ) -> None: ...
    def set_tuning(
        self,
        within: tuple[float, float, float],
        across: tuple[float, float, float],
        ranks: int,
        winners: Sequence[tuple[int, int]],
        /,
    ) -> None:
        """Each winner is its least size in bytes, and its place in `allreduce_algorithms()`."""
    def add_group(
        self,
        id: int,
        ranks: Sequence[int],
        rank: int,
        hosts: Sequence[int],
        channels: SharedMemory | None,
        offset: int,
        doorbells: Sequence[int],
        network: Network | None,
        network_ranks: Sequence[int],
        nodes: Sequence[int] = (),
        servers: int = 0,
        servers_network: Network | None = None,
    ) -> Group:
        """Add a group of the job's `ranks`, in which this process has the group rank `rank`."""
    def trace(self, *, on: bool) -> list[tuple]:
        """Turn tracing on or off, and return what was traced since the last call."""
    def stop(self) -> None: ...
    def is_broken(self) -> bool: ...
    def statistics(self) -> dict[str, int]: ...

class Watchdog:
    """Limits are in seconds. `signal` makes faulthandler write all stacks to `file`."""

    def __init__(
        self,
        engine: Engine,
        network: Network,
        rank: int,
        hostnames: Sequence[str],
        warning: float,
        timeout: float,
        silence: float,
        signal: int,
        file: int,
        /,
    ) -> None: ...
    def is_first_to_fail(self) -> bool: ...
    def summon(self, rank: int, text: str, /) -> None:
        """Have that rank's watchdog write the short text to the file of `take_summons`."""
    def take_summons(self, file: int, /) -> None: ...
    def stop(self) -> list[int]:
        """Stop, and return how many messages were sent to each rank."""
    def drain(self, messages: int, /) -> None:
        """Receive the rest of the `messages` that were sent to this rank."""

class Timer:
    def __init__(self, seconds: float, text: str, exit_status: int, /) -> None: ...
    def cancel(self) -> None: ...

def memfd_create(name: str, /) -> int:
    """Stand in for `os.memfd_create`, which Pythons that were built on an old C library lack."""

def report_sudden_exits(path: str, line: str, /) -> None:
    """The core writes `line` to `path` before it ends the rank, except after a mismatch."""

def make_exit_raise_an_instance() -> None:
    """Before Python 3.12, `sys.exit` raises a bare status unless something catches it."""

def exit_after_python(status: int, /) -> None:
    """End the process once Python is finalized, before mpi4py can finalize MPI."""

def rehearse_planning(hosts: Sequence[int], /) -> int: ...
def rehearse_a_wait(ranks: int, calls_differ: bool, /) -> str: ...
def sample_control_message(is_report: bool, /) -> bytes: ...
def read_control_message(is_report: bool, message: bytes, ranks: int, /) -> bytes: ...
def checksum(address: int, bytes: int, /) -> int: ...
def address_of(buffer: object, /) -> int: ...
def prefer_huge_pages(address: int, bytes: int, /) -> None: ...
def channel_bytes(rank: int, hosts: Sequence[int], /) -> int: ...
def rank_list(ranks: Sequence[int], /) -> str: ...
def skip_frames_in(folder: str, /) -> None: ...
def call_site() -> str | None: ...
def set_call_site(site: str | None, /) -> None:
    """Give this thread's calls that site, or with `None` their own again."""

def read_dlpack(capsule: object, /) -> tuple[int, int | None]:
    """Return a dense tensor's address, and the ordinal of its GPU. The capsule stays unused."""

def instruction_sets() -> list[str]: ...
def allreduce_algorithms() -> list[str]: ...
def cheapest_allreduce(hosts: Sequence[int], bytes: int, servers: int = 0) -> str: ...
def simulate(
    algorithm: int,
    hosts: Sequence[int],
    within: tuple[float, float, float],
    across: tuple[float, float, float],
    bytes: int,
    /,
) -> float:
    """Return the seconds. A link is its latency, the gap between messages, and a byte's time."""

def schedules(
    name: str, hosts: Sequence[int], counts: Sequence[int], root: int = 0, servers: int = 0
) -> list[tuple[bytes, bytes]]:
    """Return each rank's blocks and steps, as the structs of csrc/algorithms/schedule.hpp."""

def thin_product(
    instruction_set: str,
    product: int,
    is_double: bool,
    addresses: Sequence[int],
    rows: int,
    columns: int,
    rank: int,
    /,
) -> None:
    """See csrc/device/thin.hpp. The addresses are those of the matrix, left and right."""

def compile_kernels(nvrtc: str, architecture: int, driver_major: int, /) -> tuple[bytes, str]:
    """Return the CUBIN, and the compiler's log."""

def run_kernel(
    processor: str | Stream,
    kernel_op: int,
    from_type: int,
    to_type: int,
    count: int,
    out: int,
    first: int,
    second: int = 0,
    weights: tuple[int, int, int] = (1, 1, 1),
    factor: float = 1.0,
) -> None: ...

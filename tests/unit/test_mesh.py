"""Only the job gets in. These meshes live in this process, and the strangers call only them."""

import contextlib
import hashlib
import hmac
import os
import pickle
import random
import socket
import struct
import threading
import time

import pytest
from harness.peers import wait_until

import rondel
from rondel import _core

SECRET = b"the secret of the job under test"
HERE = "127.0.0.1"
GREETING, CONTROL, DATA = 8 + 16, 0, 1
MESSAGE, LOST = 0, 3


@pytest.fixture
def meshes():
    """`meshes(n)` returns n connected ranks."""
    with contextlib.ExitStack() as stack:

        def make(count, secret=SECRET, address=HERE):
            made = [
                _core.Mesh(secret, rank, 4, _core.Listener(address, 0)) for rank in range(count)
            ]
            for mesh in made:
                stack.callback(mesh.close)
                for rank, peer in enumerate(made):
                    mesh.introduce(rank, f"host{rank}", address, peer.port)
            return made

        yield make


def frame(body=b"", kind=MESSAGE, rank=0, tag=0, channel=0, length=None):
    return (
        struct.pack("IiiIQ", kind, rank, tag, len(body) if length is None else length, channel)
        + body
    )


def call(mesh):
    return socket.create_connection((HERE, mesh.port), timeout=20)


def request(greeting, secret, caller=1, callee=0, kind=CONTROL):
    """The dialler's half of the handshake, by Python's own HMAC. Returns it with the answer."""
    transcript = greeting + os.urandom(16) + struct.pack("iiIIQ", caller, callee, kind, 0, 0)
    proofs = [
        hmac.digest(secret, role + transcript, hashlib.sha256) for role in (b"dial", b"accept")
    ]
    return transcript[GREETING:] + proofs[0], proofs[1]


def read(connection, count):
    return connection.recv(count, socket.MSG_WAITALL)


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True


def assert_undisturbed(first, second):
    assert first.take(None, 0, 0) is None, "nothing of the stranger's is there to be unpickled"
    second.post(0, 0, 0, b"still here")
    assert first.take(None, 0, 0, 20) == (1, b"still here")
    first.check(range(4))


@pytest.mark.parametrize("length", [0, 1, 32, 55, 56, 63, 64, 65, 119, 120, 300])
def test_the_proofs_are_hmac_sha256(meshes, length):
    secret = random.Random(length).randbytes(length)
    (mesh,) = meshes(1, secret)
    with call(mesh) as peer:
        sent, expected = request(read(peer, GREETING), secret)
        peer.sendall(sent + frame(b"hello"))
        assert read(peer, 32) == expected
        assert mesh.take(None, 0, 0, 20) == (1, b"hello")


@pytest.mark.parametrize("address", [HERE, "::1"])
def test_ranks_that_dial_each_other_at_once_keep_their_order(meshes, address):
    if address == "::1" and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    pair = meshes(2, address=address)
    messages = [random.Random(n).randbytes(n**3) for n in range(0, 150, 7)]
    for message in messages:
        for rank, mesh in enumerate(pair):
            mesh.post(1 - rank, 5, 1, message)
    for rank, mesh in enumerate(pair):
        assert [mesh.take(1 - rank, 5, 1, 20)[1] for _ in messages] == messages


def test_a_connection_is_made_only_when_it_is_used(meshes):
    before = _core.socket_statistics()["opened"]
    ranks = meshes(4)
    assert _core.socket_statistics()["opened"] - before == 4
    ranks[3].post(2, 0, 0, b"")
    assert ranks[2].take(None, 0, 0, 20) == (3, b"")
    assert _core.socket_statistics()["opened"] - before == 4 + 2


STRANGERS = {
    "a frame with no proof": lambda greeting: frame(pickle.dumps(print)) * 10,
    "another secret": lambda greeting: request(greeting, b"another job")[0] + frame(b"x"),
    "a proof for another challenge": lambda _: (
        request(b"rondel/1" + bytes(16), SECRET)[0] + frame()
    ),
    "a proof for another rank": lambda greeting: request(greeting, SECRET, callee=2)[0] + frame(),
    "a rank that the job lacks": lambda greeting: request(greeting, SECRET, caller=4)[0] + frame(),
    "its own greeting": lambda greeting: greeting * 9,
    "http": lambda _: b"GET / HTTP/1.1\r\nHost: localhost\r\n" * 4,
}


@pytest.mark.parametrize("words", STRANGERS.values(), ids=STRANGERS)
def test_a_stranger_is_turned_away(meshes, words):
    first, second = meshes(2)
    with call(first) as stranger:
        stranger.sendall(words(read(stranger, GREETING)))
        assert is_closed(stranger)
    assert_undisturbed(first, second)


def test_no_changed_bit_of_a_request_passes(meshes):
    first, second = meshes(2)
    for bit in range(8 * 72):
        with call(first) as stranger:
            sent = bytearray(request(read(stranger, GREETING), SECRET)[0])
            sent[bit // 8] ^= 1 << bit % 8
            stranger.sendall(sent)
            assert read(stranger, 64) == bytes(32)
    assert_undisturbed(first, second)


def test_garbage_and_sudden_ends_disturb_nobody(meshes):
    first, second = meshes(2)
    draw = random.Random(0)
    for _ in range(300):
        with call(first) as stranger, contextlib.suppress(ConnectionError):
            stranger.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", draw.randrange(2), 0)
            )
            stranger.sendall(draw.randbytes(int(2 ** draw.uniform(0, 17)) - 1))
    assert_undisturbed(first, second)


def test_silent_clients_are_few_and_brief_and_keep_no_rank_out(meshes):
    first, second = meshes(2)
    before = _core.socket_statistics()["open"]
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(call(first)) for _ in range(400)]
        silent[-1].sendall(b"the start of a request")
        assert_undisturbed(first, second)
        assert _core.socket_statistics()["open"] - before < 300
        assert all(map(is_closed, silent))
    assert _core.socket_statistics()["open"] - before == 2


def test_a_second_job_is_refused_and_told_so(meshes):
    first, second = meshes(2)
    _, other = meshes(2, b"the secret of another job")
    other.introduce(0, "host0", HERE, first.port)
    other.post(0, 0, 0, pickle.dumps(print))
    assert other.take(0, 0, 0, 0.2) is None
    with pytest.raises(rondel.PeerError, match=r"rank 0 on host0 .* another secret"):
        wait_until(lambda: other.check(range(2)))
    assert_undisturbed(first, second)


@pytest.mark.parametrize("greeting", [b"rondel/1" + bytes(16), b"SSH-2.0-OpenSSH_9.2p1 Debian\r\n"])
def test_a_rank_tells_nothing_to_a_port_that_cannot_prove_the_secret(meshes, greeting):
    _, mesh = meshes(2)
    with socket.create_server((HERE, 0)) as impostor:
        mesh.introduce(0, "host0", *impostor.getsockname())
        mesh.post(0, 0, 0, b"the gradients")
        with impostor.accept()[0] as line, contextlib.suppress(ConnectionError):
            line.sendall(greeting + bytes(32) + frame(pickle.dumps(print)))
            heard = read(line, 4096)
            assert len(heard) == (72 if greeting.startswith(b"rondel") else 0)
    with pytest.raises(rondel.PeerError, match="cannot connect"):
        wait_until(lambda: mesh.check(range(2)))
    assert mesh.take(None, 0, 0) is None


def test_a_rank_that_is_dropped_among_strangers_dials_again(meshes):
    _, mesh = meshes(2)
    with socket.create_server((HERE, 0)) as listener:
        mesh.introduce(0, "host0", *listener.getsockname())
        mesh.post(0, 0, 0, b"")
        listener.settimeout(20)
        for _ in range(3):
            listener.accept()[0].close()
        mesh.check(range(2))


def test_a_loss_reaches_ranks_that_have_no_connection_to_the_lost_one(meshes):
    chain = meshes(4)
    for rank in range(3):
        chain[rank + 1].post(rank, 0, 0, b"")
        assert chain[rank].take(None, 0, 0, 20)
    chain[3].close()
    with pytest.raises(rondel.PeerError, match="rank 1 on host3 is gone, since rank 2") as caught:
        wait_until(lambda: chain[0].check([0, 3]))
    assert caught.value.missing_rank == 1
    chain[0].check([0, 1, 2])


def test_a_resting_rank_may_exit_until_it_is_needed(meshes):
    first, second = meshes(2)
    second.post(0, 0, 0, b"its last words")
    second.rest(is_resting=True)
    second.flush(20)
    second.close()
    time.sleep(0.4)
    first.check(range(2))
    assert first.take(1, 0, 0, 20) == (1, b"its last words")
    assert first.take(1, 0, 0) is None
    with pytest.raises(rondel.PeerError, match="rank 1 on host1 is gone"):
        wait_until(lambda: first.take(1, 0, 0) or first.check(range(2)))


@pytest.mark.parametrize(
    "bad", [frame(kind=9), frame(kind=LOST, rank=4), frame(rank=-1), frame(length=2**32 - 1)]
)
def test_a_damaged_frame_from_a_rank_is_that_ranks_loss(meshes, bad):
    (mesh,) = meshes(1)
    with call(mesh) as peer:
        peer.sendall(request(read(peer, GREETING), SECRET)[0] + bad + frame(b"behind it"))
        with pytest.raises(rondel.PeerError, match=r"rank 1 is gone.*damaged"):
            wait_until(lambda: mesh.check(range(2)))
    assert mesh.take(None, 0, 0) is None


@pytest.mark.parametrize("length", [8 << 10, 9 << 10, 2**32 + 16, 2**63, 2**64 - 1])
def test_a_link_takes_no_message_that_is_longer_than_its_room(meshes, length):
    (mesh,) = meshes(1)
    engine = _core.Engine(_core.SharedMemory(_core.DOORBELL_BYTES), 0, may_spin=False)
    ranks = [0, 1]
    network = mesh.network(0, ranks, ranks, 1)
    group = engine.add_group(0, ranks, 0, ranks, None, 0, [0], network, ranks)
    leaving = group.leave("left")
    with call(mesh) as peer:
        peer.sendall(request(read(peer, GREETING), SECRET, kind=DATA)[0])
        peer.sendall(struct.pack("Q", length) + b"\xff" * 50_000)
        # A message that fits has a wrong signature, and the next one's length is too great.
        with pytest.raises(rondel.PeerError, match=r"rank 1 is gone.*wrong length"):
            leaving.wait()
    engine.stop()


def test_threads_may_share_a_mesh(meshes):
    first, second = meshes(2)
    echoes = {}

    def talk(tag):
        for number in range(200):
            first.post(1, 0, tag, bytes([number]))
            second.post(0, 0, tag, second.take(0, 0, tag, 20)[1])
        echoes[tag] = b"".join(first.take(1, 0, tag, 20)[1] for _ in range(200))

    threads = [threading.Thread(target=talk, args=(tag,)) for tag in range(-2, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert echoes == dict.fromkeys(range(-2, 2), bytes(range(200)))


def reference_frames(stream, ranks):
    """The whole frames at the start of the stream, or None if a header among them is bad."""
    frames = []
    while len(stream) >= 24:
        kind, rank, _, length, _ = struct.unpack_from("IiiIQ", stream)
        if kind > 4 or not 0 <= rank < ranks or length > _core.MOST_FRAME_BYTES:
            return None
        if len(stream) < 24 + length:
            break
        frames.append(stream[: 24 + length])
        stream = stream[24 + length :]
    return frames


def test_the_frame_parser_agrees_with_a_reference_on_damaged_streams():
    draw, refused = random.Random(0), 0
    for _ in range(10_000):
        sizes = [draw.choice([0, 0, 1, 23, 24, 100]) for _ in range(draw.randrange(5))]
        stream = bytearray().join(
            frame(draw.randbytes(n), draw.randrange(5), draw.randrange(3)) for n in sizes
        )
        for _ in range(draw.randrange(4) if stream else 0):
            stream[draw.randrange(len(stream))] = draw.choice(
                [0, 1, 64, 128, 255, draw.randrange(256)]
            )
        cuts = sorted(draw.randrange(len(stream) + 1) for _ in range(draw.randrange(1, 8)))
        pieces = [bytes(stream[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        if (expected := reference_frames(bytes(stream), 3)) is None:
            refused += 1
            with pytest.raises(RuntimeError, match="damaged"):
                _core.parse_frames(pieces, 3)
        else:
            assert _core.parse_frames(pieces, 3) == expected
    assert 1000 < refused < 9000

"""The ranks meet through a store of torch's: torchrun's, a live group's, or one on MASTER_ADDR.

torchrun's store outlives the ranks, and its count of restarts may differ between nodes. So no key
has a fixed name, but for one list of tickets. Each rank adds a random ticket to that list, and rank
0 answers with a random name for this meeting. A dead rank never uses the name.

Anybody may write to the store, so every request and reply bears a seal that needs the job's key.
"""

import contextlib
import datetime
import hmac
import itertools
import json
import math
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from rondel import _core
from rondel._bootstrap import launchers
from rondel._bootstrap.launchers import SECRET
from rondel._bootstrap.store import Decide, Store, derive, given_secret, polling
from rondel._errors import RondelError, StallError

_TICKETS, _STRANGER = "tickets", "stranger"
_PATIENCE = datetime.timedelta(days=7)
"""Rondel's own timers report a late rank, and end the wait if the user has set a limit."""
_READING_SECONDS = 5.0


class TorchStore(Store):
    origin = "met through torch's store"

    def __init__(
        self, store: Any, rank: int, size: int, key: bytes, timeout: float = math.inf
    ) -> None:
        from torch.distributed import PrefixStore

        self._store: Any = PrefixStore("rondel", store)
        self.rank, self.size, self.key = rank, size, key
        self._badge = derive(key, "badge").hex()[:16]
        self._ticket, self._name = f"{self._badge}-{secrets.token_hex(8)}", secrets.token_hex(8)
        self._answered: set[str] = set()
        self._round, self._timeout = 0, timeout

    def confer(self, request: Any, decide: Decide) -> Any:
        self._round += 1
        with _failing_clearly("torch's store failed while the ranks were meeting"):
            reply, problem = self._ask(request) if self.rank else self._answer(request, decide)
        if problem:
            raise RondelError(problem)
        return reply

    def close(self, *, has_met: bool) -> None:
        if not has_met:
            self._await_readers()
        del self._store  # That frees MASTER_PORT, if rank 0 has been serving it.

    def _await_readers(self) -> None:
        with contextlib.suppress(RuntimeError):  # Rank 0 may have closed the store by now.
            self._store.add(closed := f"{self._name}/closed", 1)
            for waited in () if self.rank else polling():
                if self._store.add(closed, 0) >= self.size or waited > _READING_SECONDS:
                    self._store.delete_key(closed)
                    break

    def _ask(self, request: Any) -> tuple[Any, str]:
        if self._round == 1:
            self._store.append(_TICKETS, f"\n{self._ticket}\n")
            self._name = self._take(self._ticket)
        if self._name == _STRANGER:
            return None, (
                f"rank 0 has another {SECRET} than rank {self.rank}. Give all ranks the same one, "
                "and each job a MASTER_PORT of its own."
            )
        line = json.dumps([self._ticket, self.rank, self.size, request])
        log, box = f"{self._name}/{self._round}", f"{self._ticket}/{self._round}"
        self._store.append(log, f"\n{self._sealed(log, line)}\n")
        if not (replies := self._unsealed(box, [self._take(box)])):
            return None, f"a process that lacks the job's {SECRET} has answered in torch's store"
        return json.loads(replies[0])

    def _answer(self, request: Any, decide: Decide) -> tuple[Any, str]:
        log = f"{self._name}/{self._round}"
        for _ in self._polling():
            if self._round == 1:
                self._answer_tickets()
            if len(lines := self._unsealed(log, self._lines(log))) >= self.size - 1:
                break
        tickets, ranks, sizes, requests = zip(*map(json.loads, lines), strict=True)
        replies = [None] * self.size
        if not (problem := _disagreement([0, *ranks], [self.size, *sizes])):
            by_rank = dict(zip(ranks, requests, strict=True))
            replies = decide([request, *(by_rank[rank] for rank in range(1, self.size))])
        for key in (_TICKETS, log):
            self._store.delete_key(key)
        boxes = [f"{ticket}/{self._round}" for ticket in tickets]
        texts = [json.dumps([None if problem else replies[rank], problem]) for rank in ranks]
        self._store.multi_set(boxes, list(map(self._sealed, boxes, texts)))
        return json.loads(json.dumps(replies[0])), problem

    def _answer_tickets(self) -> None:
        if new := sorted(set(self._lines(_TICKETS)) - self._answered):
            names = [self._name if ticket.startswith(self._badge) else _STRANGER for ticket in new]
            self._store.multi_set(new, names)
            self._answered.update(new)

    def _polling(self) -> Iterator[float]:
        yield from itertools.takewhile(lambda waited: waited < self._timeout, polling())
        raise StallError(
            f"rank {self.rank} has waited {self._timeout:g} s for all {self.size} ranks to call "
            "init_process_group. Look for one that has not started, or raise the timeout."
        )

    def _sealed(self, key: str, text: str) -> str:
        return f"{derive(self.key, f'{key} {text}').hex()} {text}"

    def _unsealed(self, key: str, lines: list[str]) -> list[str]:
        """Return the texts that a rank has sealed for this key, each only once."""
        texts = {line: line.partition(" ")[2] for line in lines if line.isascii()}
        return [t for line, t in texts.items() if hmac.compare_digest(line, self._sealed(key, t))]

    def _lines(self, key: str) -> list[str]:
        text = self._store.get(key) if self._store.check([key]) else b""
        return [line for line in text.decode(errors="replace").split("\n") if line]

    def _take(self, key: str) -> str:
        """Poll, since torch's own wait is deaf to Ctrl-C, and has the limit of the user's group."""
        next(_ for _ in self._polling() if self._store.check([key]))
        value = self._store.get(key).decode(errors="replace")
        self._store.delete_key(key)
        return value


def of_live_group(environment: Mapping[str, str]) -> TorchStore:
    if forming := launchers.forming:
        rank, size, store, timeout = forming
        return TorchStore(store, rank, size, given_secret(environment), timeout)
    import torch.distributed as dist

    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return TorchStore(store, dist.get_rank(), dist.get_world_size(), given_secret(environment))


def at_master(environment: Mapping[str, str]) -> TorchStore:
    """Connect to torchrun's store. With no torchrun, rank 0 serves one until the ranks have met."""
    variables = launchers.torch_variables(environment)
    assert variables is not None
    rank, size, address, port = *variables[:3], variables.port()
    key = given_secret(environment)
    host = f"[{address}]" if ":" in address and not address.startswith("[") else address
    with _failing_clearly(f"rank {rank} cannot use torch's store at MASTER_ADDR {host}:{port}"):
        import torch.distributed as dist

        stores = dist.rendezvous(f"tcp://{host}:{port}", rank, size, timeout=_PATIENCE)
        is_up = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        store, _, _ = next(stores) if is_up else _interruptibly(stores.__next__)
    return TorchStore(store, rank, size, key)


def _interruptibly(wait: Callable[[], Any]) -> Any:
    """torch's wait for the other ranks is deaf to Ctrl-C, so it gets a thread of its own."""
    outcome: Future = Future()

    def run() -> None:
        try:
            outcome.set_result(wait())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="rondel-store", daemon=True).start()
    return outcome.result()


def _disagreement(ranks: list[int], sizes: list[int]) -> str:
    advice = "Give each process a RANK of its own, and each job a MASTER_PORT of its own."
    if odd := [rank for rank, size in zip(ranks, sizes, strict=True) if size != sizes[0]]:
        theirs = sizes[ranks.index(odd[0])]
        return f"WORLD_SIZE is {sizes[0]} on rank 0, but {theirs} on rank {odd[0]}. {advice}"
    if len(set(ranks)) < len(ranks):
        twice = sorted({rank for rank in ranks if ranks.count(rank) > 1})
        return f"more than one process claims to be {_core.rank_list(twice)}. {advice}"
    return ""


@contextlib.contextmanager
def _failing_clearly(what: str) -> Iterator[None]:
    try:
        yield
    except RondelError:
        raise
    except (ImportError, RuntimeError, ValueError) as error:
        raise RondelError(f"{what}: {str(error).splitlines()[0]}") from None

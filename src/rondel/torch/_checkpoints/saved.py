"""Finds a folder's latest save, checks it, and reads its files of any format."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rondel._errors import RondelError
from rondel._storage.checkpoint import checksums, index
from rondel._storage.checkpoint import folder as folders
from rondel._storage.checkpoint.folder import COMMON
from rondel.torch._checkpoints import torch_files
from rondel.torch._checkpoints.participants import Participants
from rondel.torch._state.boxes import Box
from rondel.torch._state.pieces import Split
from rondel.torch._state.reshard import Rows
from rondel.torch._state.weights import Weights

Plan = Callable[[], object]
"""A plan changes the model or the optimizer, and has been checked."""


class Save:
    """The files of one save, as one rank reads them. Each is opened when it is first needed."""

    def __init__(self, path: Path, ranks: Participants) -> None:
        self.path, self._ranks = path, ranks
        self.common: dict[str, Any] = torch_files.opened(path / COMMON)
        self._open = functools.cache(lambda name: torch_files.opened(path / name))
        for key in self.common.keys() - {"model"}:  # A later save removes the file.
            self.common[key] = copy.deepcopy(self.common[key])

    def weights(self) -> Weights:
        weights = copy.copy(self.common["model"])
        weights.update(self.local()["model"])
        for name, (shape, boxes) in self.common.get("split", {}).items():
            read = functools.partial(self._entry, "weights", name)
            weights[name] = Split(tuple(shape), {r: Box(*box) for r, box in boxes.items()}, read)
        return weights

    def state(self, position: int) -> Split:
        """Return the optimizer's state of the parameter at this place in the save's lists."""
        shape = self.common["shapes"][position]
        if "rows" in self.common:  # Formats 1 and 2 cut only along one dimension.
            rows = self.common["rows"][position]
            boxes = {rank: Box.of_rows(shape, Rows(*its)) for rank, its in rows.items()}
        else:
            boxes = {rank: Box(*box) for rank, box in self.common["boxes"][position].items()}
        return Split(tuple(shape), boxes, functools.partial(self._entry, "rank", position))

    def local(self) -> dict[str, Any]:
        saved_ranks, ranks = self.common.get("local_ranks", 0), self._ranks
        if not saved_ranks:
            return {"model": {}, "state": {}}
        if saved_ranks != ranks.count:
            raise ValueError(
                f"it holds the local tensors of {saved_ranks} ranks, so it needs that many ranks, "
                f"not {ranks.count}"
            )
        return self._open(f"local-{ranks.rank}.pt")

    def residuals(self, rank: int) -> Any:
        return torch_files.mapped(self.path / f"own-{rank}.pt")

    def _entry(self, kind: str, key: Any, rank: int) -> Any:
        return self._open(f"{kind}-{rank}.pt")[key]


def load_latest(
    folder: Path, ranks: Participants, plan: Callable[[Save], Plan], unread: tuple[str, ...] = ()
) -> None:
    """Check the latest save on all ranks, and only then run the plan for it.

    The files whose names begin as in `unread` are not checked.
    """
    with contextlib.ExitStack() as pins:
        while True:
            latest = _pin(folder, ranks, pins)
            save = folder / str(latest.save)
            try:
                _check(save, latest, ranks, unread)
                return run(folder, ranks, lambda save=save: plan(Save(save, ranks)))
            except RondelError:
                # On a file system with no locks, a later save may have removed this one meanwhile.
                if ranks.gather(ranks.is_first and folders.counts(save))[0]:
                    raise


def run(source: Path, ranks: Participants, plan: Callable[..., Plan]) -> None:
    """Make a plan on every rank, and run it unless any rank has failed to."""
    plans: list[Plan] = []
    if problem := ranks.attempt(lambda: plans.append(plan())):
        raise _refusal(source, problem)
    if problem := ranks.attempt(plans.pop()):
        raise RondelError(f"{source} is only partly loaded, so load again before use: {problem}")


def _pin(folder: Path, ranks: Participants, pins: contextlib.ExitStack) -> index.Index:
    found: list[index.Index] = []
    if problem := ranks.attempt_on_first(lambda: found.append(folders.pin_latest(folder, pins))):
        raise _refusal(folder, problem)
    (latest,) = ranks.gather(found)[0]
    if latest.save is None:
        # The first rank looks last, since another job may be making its first save meanwhile.
        is_seen = any(ranks.gather(os.path.exists(folder / index.NAME)))
        if is_seen and not ranks.gather(os.path.exists(folder / index.NAME))[0]:
            problem = "the first rank cannot see it: use a folder that all hosts share"
            raise _refusal(folder, problem)
        raise FileNotFoundError(f"there is no checkpoint in {folder}: nothing has been saved there")
    return latest


def _check(save: Path, latest: index.Index, ranks: Participants, unread: tuple[str, ...]) -> None:
    # Hosts may have copies of their own, and then each copy is checked by the ranks that see it.
    copies = ranks.gather(_identity(save / COMMON))
    own = copies[ranks.rank]
    part, parts = copies[: ranks.rank].count(own), copies.count(own)
    if problem := ranks.attempt(lambda: checksums.check(save, latest, part, parts, unread)):
        raise _refusal(save.parent, problem)


def _identity(path: Path) -> tuple[int, int] | None:
    """Return a value that is equal on all hosts that share the file, and differs for a copy."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def _refusal(source: Path, problem: str) -> RondelError:
    return RondelError(f"cannot load {source}, and nothing has changed: {problem}")

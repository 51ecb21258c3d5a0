"""Replaces a folder's checkpoint, at once or in the background."""

import contextlib
import functools
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rondel import _checks
from rondel._errors import RondelError
from rondel._runtime import world
from rondel._storage.checkpoint import checksums, index
from rondel._storage.checkpoint import folder as folders
from rondel._storage.lock import in_step
from rondel.torch._checkpoints import background as in_background
from rondel.torch._checkpoints import torch_files
from rondel.torch._checkpoints.background import BackgroundSave
from rondel.torch._checkpoints.contents import Contents
from rondel.torch._checkpoints.participants import Participants


def save_checkpoint(
    folder: str | os.PathLike,
    model: nn.Module,
    optimizer: Optimizer,
    extra: Any = None,
    *,
    background: bool = False,
) -> BackgroundSave | None:
    """Replace the checkpoint in `folder`. Every rank calls this, with a folder that all can reach.

    Buffers and `extra`, such as the step and a scheduler's state, are those of the first rank.
    Replicas that `averaging=` has let differ are first averaged. Any other difference between the
    ranks' parameters raises `MismatchError`, unless they were given to `mark_local`.

    With `background=True`, each rank copies its part into host memory, and a thread writes that
    while training goes on. The call then returns a `BackgroundSave`.
    """
    background = _checks.flag("background", background)
    ranks = Participants.of(optimizer, "save_checkpoint()")
    in_background.finish(ranks)
    contents = Contents(model, optimizer, ranks)
    # The program may change its directory while a thread is writing.
    saving = _Saving(Path(folder).absolute() if background else Path(folder), ranks)
    try:
        problem = ranks.attempt(saving.begin) or ranks.attempt(contents.take)
        problem = problem or saving.collect(contents, extra, copies=background)
        if background and not problem:
            return in_background.start(saving.finish, ranks, saving.folder)
    except BaseException:
        saving.replacement.close()
        raise
    if failure := saving.finish(ranks, problem):
        raise RondelError(failure)
    return None


class _Saving:
    """One rank's part in one save. Only `finish` may run in the background."""

    def __init__(self, folder: Path, ranks: Participants) -> None:
        job = world.current().job if world.is_initialized() else None
        self.folder, self.replacement = folder, folders.Replacement(folder, job)
        self._ranks, self._save = ranks, folder / ranks.gather(self.replacement.save.name)[0]
        self._files: dict[str, Any] = {}
        self._written: dict[str, index.Sums] = {}

    def begin(self) -> None:
        with in_step(self._ranks.gather) as pulse:
            if self._ranks.is_first:
                self.replacement.begin(pulse)

    def collect(self, contents: Contents, extra: Any, *, copies: bool) -> str | None:
        def collect() -> None:
            files = contents.files(extra)
            self._files = in_background.snapshot(files) if copies else files

        return self._ranks.attempt(collect)

    def finish(self, ranks: Participants, problem: str | None = None) -> str | None:
        """Write the files, unless there is a problem already. Return the text of any failure."""
        with contextlib.closing(self.replacement):
            if problem := problem or ranks.attempt(self._write) or self._commit(ranks):
                self._files.clear()
                if not folders.counts(self._save):
                    shutil.rmtree(self._save, ignore_errors=True)
                ranks.gather(None)  # No rank's files are left when the lock goes.
                failure = f"cannot save to {self.folder}, which is as it was"
            else:
                problem = ranks.attempt_on_first(self.replacement.remove_earlier)
                failure = f"the save to {self.folder} may not be on the disk yet"
        ranks.gather(None)  # The lock is free before any rank goes on to save with another set.
        return problem and f"{failure}: {problem}"

    def _write(self) -> None:
        for name in list(self._files):
            self._save.mkdir(parents=True, exist_ok=True)
            path = self._save / name
            folders.write(path, functools.partial(torch.save, self._files.pop(name)))
            torch_files.opened(path)  # What would be refused later must not replace a good save.
            self._written[name] = checksums.of_file(path)

    def _commit(self, ranks: Participants) -> str | None:
        files = {name: its for some in ranks.gather(self._written) for name, its in some.items()}
        return ranks.attempt_on_first(lambda: self.replacement.commit(files))

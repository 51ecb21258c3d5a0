"""This module finds damage in the files of a save.

Each block of a file has its own checksum, so that the ranks can share the work on one file. The
checksum is the core's, which runs at the speed of memory, and is thereby part of the format.
"""

import mmap
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from rondel import _core
from rondel._storage.checkpoint.index import NAME, Damaged, Index, Sums

BLOCK = 8 << 20
_IS_FOLDER = 0x10
"""torch reads nothing from a zip member that has this attribute, which no CRC covers."""


def of_file(path: Path) -> Sums:
    size = path.stat().st_size
    return [size, *_of_blocks(path, range(-(-size // BLOCK)))]


def share(files: dict[str, Sums], rank: int, count: int) -> dict[str, range]:
    """Return the blocks that one of `count` ranks checks, by file.

    If as many ranks have saved, each rank checks the files that it is about to read anyway.
    """
    blocks, turn = {}, 0
    writers: dict[str, set[str]] = {}
    for name in files:
        kind, _, writer = Path(name).stem.partition("-")
        writers.setdefault(kind, set()).add(writer)
    everyone = set(map(str, range(count)))
    for name, sums in files.items():
        kind, _, writer = Path(name).stem.partition("-")
        if writers[kind] == everyone:
            blocks[name] = range(len(sums) - 1 if int(writer) == rank else 0)
        else:
            blocks[name] = range((rank - turn) % count, len(sums) - 1, count)
            turn += len(sums) - 1
    return {name: numbers for name, numbers in blocks.items() if numbers}


def check(save: Path, index: Index, rank: int, count: int, unread: tuple[str, ...] = ()) -> None:
    """Between them, the `count` ranks that see this copy of the save check every byte of it.

    They leave out the files whose names begin as in `unread`.
    """
    if index.version == 1:
        paths = sorted(path for path in save.glob("*.pt") if not path.name.startswith(unread))
        for turn, path in enumerate(paths):
            _check_zip(path, slice((rank - turn) % count, None, count))
        return
    if rank == 0 and (save / NAME).read_bytes() != index.encode():
        raise Damaged(f"{save / NAME} is damaged: copy {save.parent / NAME} in its place")
    files = {name: sums for name, sums in index.files.items() if not name.startswith(unread)}
    for name, blocks in share(files, rank, count).items():
        path, (size, *expected) = save / name, index.files[name]
        if (found := path.stat().st_size) != size:
            raise _damaged(path, f"it has {found} bytes, but {size} were saved")
        for block, checksum in zip(blocks, _of_blocks(path, blocks), strict=True):
            if checksum != expected[block]:
                start, end = block * BLOCK, min((block + 1) * BLOCK, size)
                raise _damaged(path, f"bytes {start} to {end - 1} do not match their checksum")


def _of_blocks(path: Path, blocks: Iterable[int]) -> Iterator[int]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        for block in blocks:
            length = min(BLOCK, size - block * BLOCK)
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            with mmap.mmap(
                file.fileno(), length, flags, mmap.PROT_READ, offset=block * BLOCK
            ) as data:
                yield _core.checksum(_core.address_of(data), length)


def _check_zip(path: Path, members: slice) -> None:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                has_sums = any(member.CRC for member in archive.infolist())  # torch can omit them.
                for member in archive.infolist()[members]:
                    if member.external_attr & _IS_FOLDER:
                        raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
                    with archive.open(member) as content:
                        while has_sums and content.read(1 << 20):
                            pass
        except Exception as error:  # Damaged headers raise errors of many kinds.
            raise _damaged(path, str(error) or type(error).__name__) from None


def _damaged(path: Path, cause: str) -> Damaged:
    return Damaged(f"{path} is damaged: {cause}. Restore it from a backup, or load another folder")

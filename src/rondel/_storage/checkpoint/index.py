"""`checkpoint.json` names the latest whole save, and has the checksums of that save's files.

An index has one spelling, which ends with a CRC-32 of the rest. So no byte of it can change
unseen, not even a space. An index of format 1 has only the version and the name of the save.
"""

import json
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

VERSION = 3
NAME = "checkpoint.json"
_SAVE = re.compile("save-[0-9a-f]{32}")

Sums = list[int]
"""This list holds a file's size, and then the checksum of each of its blocks."""


class Damaged(ValueError):
    pass


class Index(NamedTuple):
    version: int
    save: str | None
    """There is no save until the folder's first one counts."""
    files: dict[str, Sums]
    kept: list[str]
    """These saves were found with no sound index. Nothing has replaced them, so they stay."""

    def encode(self) -> bytes:
        facts = self._asdict()
        return json.dumps(facts | {"checksum": zlib.crc32(json.dumps(facts).encode())}).encode()


EMPTY = Index(VERSION, None, {}, [])


def saves_in(folder: Path) -> list[str]:
    try:
        return sorted(filter(_SAVE.fullmatch, os.listdir(folder)))
    except FileNotFoundError:
        return []


def read(folder: Path) -> Index:
    """Only a folder that has never had a whole save gives `EMPTY`."""
    path = folder / NAME
    try:
        try:
            text = path.read_bytes()
        except FileNotFoundError:
            if not saves_in(folder) and not path.is_symlink():
                return EMPTY
            text = path.read_bytes()  # A first save may have begun meanwhile.
        return _decode(text)
    except FileNotFoundError:
        cause = "it is missing"
    except Damaged as error:
        cause = str(error)
    raise Damaged(f"{path} is damaged: {cause}. {_remedy(folder)}")


def _decode(text: bytes) -> Index:
    try:
        facts = json.loads(text)
        version, save = facts["version"], facts["save"]
    except (ValueError, KeyError, TypeError):
        raise Damaged("it is not the JSON of an index") from None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{NAME} has format version {version}, but this Rondel reads only up to {VERSION}: "
            "upgrade it. If no later Rondel has saved here, that file is damaged"
        )
    if version in (2, VERSION) and text == EMPTY._replace(version=version).encode():
        return EMPTY
    if not (isinstance(save, str) and _SAVE.fullmatch(save)):
        raise Damaged(f"it names {save!r}, which is no save")
    if facts == {"version": 1, "save": save}:
        return Index(1, save, {}, [])
    index = Index(version, save, facts.get("files"), facts.get("kept"))
    if index.encode() != text:
        raise Damaged("it does not match its checksum")
    return index


def _remedy(folder: Path) -> str:
    saves, afresh = saves_in(folder), "remove the folder to start afresh"
    if copies := [str(folder / s / NAME) for s in saves if (folder / s / NAME).exists()]:
        return f"Copy {' or '.join(copies)} in its place, or {afresh}"
    if saves:
        text = json.dumps({"version": 1, "save": saves[0]})
        return f"The folder has {', '.join(saves)}. Name one in an index like {text}, or {afresh}"
    return f"Restore the checkpoint from a backup, or {afresh}"

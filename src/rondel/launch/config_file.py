"""This module reads horovodrun's YAML file, which `--config-file` names."""

from typing import Any, NamedTuple

import yaml

from rondel._horovod_options import OPTIONS
from rondel.launch.arguments import read_at_most

_MAX_BYTES = 64 << 10
_MAX_DEPTH = 8
_BY_KEY = {option.key: option for option in OPTIONS}
_SECTIONS = {key.partition(".")[0] for key in _BY_KEY}
_NULLS = ("", "~", "null", "Null", "NULL")


class ConfigFile(NamedTuple):
    variables: dict[str, str]
    unused: list[str]
    """These keys have no effect. Horovod skips unknown keys, so they are no error."""
    controller: str = ""


def read(path: str) -> ConfigFile:
    data = read_at_most(path, _MAX_BYTES, "config file")
    try:
        return parse(data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse(data: bytes) -> ConfigFile:
    file = ConfigFile({}, [])
    for section, content in _mapping(_load(data), "the file").items():
        if section == "controller":
            controller = _text(content, section).lower()
            if controller not in ("mpi", "gloo", ""):
                raise ValueError(f"controller: expected mpi or gloo, got {controller[:100]!r}")
            file = file._replace(controller=controller)
        elif section not in _SECTIONS:
            file.unused.append(section)
        else:
            for name, value in _mapping(content, section).items():
                if not (option := _BY_KEY.get(key := f"{section}.{name}")):
                    file.unused.append(key)
                elif text := _text(value, key):
                    try:
                        file.variables[option.variable] = option.convert(text)
                    except ValueError as error:
                        raise ValueError(f"{key}: {error}") from None
    return file


def _load(data: bytes) -> Any:
    # BaseLoader makes only strings, lists and dicts, and never copies what an alias refers to.
    try:
        depth = 0
        for event in yaml.parse(data, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise ValueError(f"it is nested deeper than the limit of {_MAX_DEPTH} levels")
        return yaml.load(data, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML: {error}") from None


def _mapping(value: Any, where: str) -> dict[str, Any]:
    if value is None or value in _NULLS:
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"{where} must hold lines of the form `key: value`")
    return value


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key}: expected one value, got a {type(value).__name__}")
    return "" if value in _NULLS else value

"""horovodrun's YAML file."""

from typing import Any, NamedTuple

import yaml

from rondel.launch.files import read_at_most
from rondel.launch.tuning import OPTIONS

MOST_BYTES = 64 << 10
MOST_DEPTH = 8

_BY_KEY = {option.key: option for option in OPTIONS}
_SECTIONS = tuple(dict.fromkeys(key.partition(".")[0] for key in _BY_KEY))
_NULLS = ("", "~", "null", "Null", "NULL")


class Config(NamedTuple):
    variables: dict[str, str]
    unused: list[str]
    """What has no effect. Horovod passes over keys that it does not know, so they are no error."""


def read(path: str) -> Config:
    data = read_at_most(path, MOST_BYTES, "config file")
    try:
        return parse(data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse(data: bytes) -> Config:
    config = Config({}, [])
    for section, content in _mapping(_load(data), "the file").items():
        if section == "controller":
            controller = _text(content, section).lower()
            if controller not in ("mpi", "gloo", ""):
                raise ValueError(f"controller: expected mpi or gloo, got {controller[:100]!r}")
            if controller == "gloo":
                config.unused.append("controller: gloo")
        elif section not in _SECTIONS:
            config.unused.append(section)
        else:
            for name, value in _mapping(content, section).items():
                _take(f"{section}.{name}", value, config)
    return config


def _take(key: str, value: Any, config: Config) -> None:
    if key not in _BY_KEY:
        config.unused.append(key)
    elif text := _text(value, key):
        try:
            config.variables[_BY_KEY[key].variable] = _BY_KEY[key].convert(text)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None


def _load(data: bytes) -> Any:
    # This loader makes only strings, lists and dicts, and never copies what an alias refers to.
    try:
        depth = 0
        for event in yaml.parse(data, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH:
                raise ValueError(f"it is nested deeper than the limit of {MOST_DEPTH} levels")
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

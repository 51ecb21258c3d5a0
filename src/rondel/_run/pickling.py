"""The call of `rondel.run` is pickled with the caller's import path and the function's source.

Tracebacks need the lines: cloudpickle drops a file's name, and no rank can read a notebook's cell.
"""

import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import cloudpickle

from rondel._errors import RondelError

Call = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]
_PYTHON = "{}.{}".format(*sys.version_info)


def dumps(call: Call) -> bytes:
    files: set[str] = set()

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, CodeType):
                files.add(obj.co_filename)
                return marshal.loads, (marshal.dumps(obj),)
            return super().reducer_override(obj)

    # What follows the standard library must not hide the packages of another `executable`.
    standard = os.path.dirname(os.__file__)
    split = sys.path.index(standard) if standard in sys.path else len(sys.path)
    pickle.dump((_PYTHON, sys.path[:split], sys.path[split:]), stream := io.BytesIO())
    try:
        Pickler(stream).dump(call)
    except Exception as error:
        raise TypeError(
            f"the function, its arguments or something that it refers to cannot be pickled: "
            f"{error}. Make that object inside the function."
        ) from error
    pickle.dump({name: linecache.getlines(name) for name in files}, stream)
    return stream.getvalue()


def loads(data: bytes) -> Call:
    python, before, after = pickle.load(stream := io.BytesIO(data))
    if python != _PYTHON:  # Another version's bytecode would crash this interpreter.
        versions = f"Python {python}, but {sys.executable} is {_PYTHON}"
        raise RondelError(f"the function comes from {versions}. They must be equal.")
    sys.path[:0] = [folder for folder in before if folder not in sys.path]
    sys.path += [folder for folder in after if folder not in sys.path]
    call = pickle.load(stream)
    for name, lines in pickle.load(stream).items():
        if lines:  # With no time of change, the cache never looks at the disk again.
            linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return call

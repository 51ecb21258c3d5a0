"""Pickles a function so that its tracebacks still show its file and its lines.

cloudpickle drops the file's name, and a rank could not read a notebook's cell in any case.
"""

import io
import linecache
import marshal
import pickle
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.files: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            self.files.add(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def dumps(obj: Any) -> bytes:
    pickler = _Pickler(stream := io.BytesIO())
    pickler.dump(obj)
    pickle.dump({name: linecache.getlines(name) for name in pickler.files}, stream)
    return stream.getvalue()


def loads(data: bytes) -> Any:
    stream = io.BytesIO(data)
    obj = pickle.load(stream)
    for name, lines in pickle.load(stream).items():
        if lines:  # with no time of change, the cache never looks at the disk again
            linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return obj

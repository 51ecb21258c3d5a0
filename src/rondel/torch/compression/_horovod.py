"""Carries a bucket through a class with Horovod's methods `compress` and `decompress`."""

from typing import Any

from rondel import _core
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._reducer.bucket import Bucket
from rondel.torch._reducer.comm import BucketComm, Work
from rondel.torch._strategy.listeners import Gradients


class HorovodComm(BucketComm):
    is_repeatable = False

    def __init__(self, compressor: Any) -> None:
        self._compressor = compressor

    def work(self, group: _core.Group, bucket: Bucket) -> Work:
        return HorovodWork(group, bucket, self._compressor)


class HorovodWork(Work):
    def __init__(self, group: _core.Group, bucket: Bucket, compressor: Any) -> None:
        super().__init__(group, bucket)
        self._compressor = compressor

    def _send(self, flags: bytes) -> None:
        pairs = [self._compressor.compress(buffer.detach()) for buffer in self._buffers]
        self._sent = [ADAPTER.dense(smaller, writes=False) for smaller, _ in pairs]
        self._contexts = [context for _, context in pairs]
        if len({tensor.dtype for tensor in self._sent}) > 1:
            raise ValueError(
                "a compressor must give tensors of one dtype for gradients of one dtype"
            )
        bucket = self.bucket
        manifest = _core.Manifest(bucket.signatures, [tensor.nbytes for tensor in self._sent])
        spec = bucket.spec_for(self._sent[0].dtype)
        self._operation = self._allreduce(spec, bucket.label, manifest, self._sent, flags=flags)

    def results(self) -> Gradients:
        for buffer, smaller, context in zip(self._buffers, self._sent, self._contexts, strict=True):
            buffer.detach().copy_(self._compressor.decompress(smaller, context))
        return super().results()

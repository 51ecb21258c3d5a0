"""Runs a program that was written for a real GPU on the stand-in. Its times mean nothing.

    python tests/standin/rehearse.py examples/digits.py --device cuda
    python tests/standin/rehearse.py -m rondel.cli bench kernel --device cuda

Its tensors pose as CUDA ones (see posing.py), and `torch.distributed` runs on Gloo.
"""

import os
import runpy
import sys
from ctypes import CDLL, byref, c_void_p
from pathlib import Path


def main():
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    import standin

    os.environ.update(standin.ENVIRONMENT)
    import torch

    import rondel.torch as hvd
    from rondel.bench.device import Device
    from standin import posing

    posing.install()
    torch.cuda.get_device_capability = lambda device=None: (9, 0)  # torch's broadcast asks
    select_gpu = hvd.select_gpu

    def select_posing_gpu():
        driver, context = CDLL(str(standin.LIBRARY)), c_void_p()
        driver.cuDevicePrimaryCtxRetain(byref(context), select_gpu().index)
        driver.cuCtxPushCurrent_v2(context)  # as torch does
        return torch.device("cpu")

    hvd.select_gpu = select_posing_gpu
    Device.select = lambda kind, comm: Device(select_posing_gpu(), "gloo", "stand-in")
    Device.wait = lambda _: standin.calls().synchronize(posing.state.stream)

    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()

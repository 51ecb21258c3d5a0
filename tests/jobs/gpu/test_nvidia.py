"""Rondel against NVIDIA's real compiler, headers and libraries, none of which needs a GPU."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import standin
from standin import NVIDIA

from rondel import RondelError, _core
from rondel._runtime import gpu

ROOT = Path(__file__).resolve().parents[3]
ENTRIES = (
    "UInt8 Int8 UInt16 Int16 UInt32 Int32 UInt64 Int64 Int128 Float16 BFloat16 Float32 Float64"
)


@pytest.fixture
def nvrtc(monkeypatch):
    monkeypatch.setenv("RONDEL_NVRTC_LIBRARY", str(NVIDIA / "cu13/lib/libnvrtc.so.13"))
    return gpu.find("nvrtc")


@pytest.mark.parametrize("architecture", [75, 90, 100])
def test_every_kernel_compiles_with_no_warning_and_keeps_to_registers(nvrtc, architecture):
    cubin, log = _core.compile_kernels(nvrtc, architecture, 13)
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in log
    entries = re.findall(rf"entry function 'rondel_(\w+)' for 'sm_{architecture}'", log)
    assert sorted(entries) == sorted(ENTRIES.split())
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}


@pytest.mark.parametrize(
    ("architecture", "driver", "message"),
    [
        (70, 13, "cannot compile for this GPU, an sm_70.*nvidia-cuda-nvrtc-cu12"),
        (990, 13, "cannot compile for this GPU, an sm_990.*pip install -U"),
        (90, 12, "too new for a driver of CUDA 12.*nvidia-cuda-nvrtc-cu12"),
    ],
)
def test_an_nvrtc_that_does_not_suit_gives_the_remedy(nvrtc, architecture, driver, message):
    with pytest.raises(RondelError, match=message):
        _core.compile_kernels(nvrtc, architecture, driver)


def check_declarations(csrc):
    folders = [NVIDIA / "cu13/include", NVIDIA / "cu13/include/cccl", NVIDIA / "nccl/include"]
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-fsyntax-only"]
    command += [f"-I{csrc}", *(f"-isystem{folder}" for folder in folders)]
    command += [ROOT / "tests/declarations.cpp"]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_what_is_declared_by_hand_is_what_the_headers_declare():
    done = check_declarations(ROOT / "csrc")
    assert done.returncode == 0, done.stderr


def test_a_wrong_declaration_would_be_caught(tmp_path):
    shutil.copytree(ROOT / "csrc", tmp_path, dirs_exist_ok=True)
    header = tmp_path / "device/cuda/driver.hpp"
    text = header.read_text().replace("NotReady = 600", "NotReady = 601")
    text = text.replace('cuMemAlloc, "_v2"', 'cuMemAlloc, ""')
    header.write_text(
        text.replace("Result(Stream, Event, unsigned)", "Result(Event, Stream, unsigned)")
    )
    failures = re.findall(
        r"static.assert.*failed.*?(\w+)\W*$", check_declarations(tmp_path).stderr, re.M
    )
    assert set(failures) == {"CUDA_ERROR_NOT_READY", "cuMemAlloc", "cuStreamWaitEvent"}


def test_the_wheels_libraries_are_found_and_serve(program):
    job = program(
        f"""
        import site
        site.getsitepackages = lambda *_: [{str(NVIDIA.parent)!r}]
        import rondel
        from rondel import _core
        from rondel._runtime import gpu as _gpu

        nvrtc, nccl = _gpu.find("nvrtc"), _gpu.find("nccl")
        gpu = _core.Gpu(0, {str(standin.LIBRARY)!r}, nvrtc, "nccl", nccl, "")
        print(nvrtc, nccl, gpu.nccl_version)
        """,
        mpi=None,
        timeout=120,
    )
    assert job.status == 0, job.output
    assert job.output.split() == [
        str(NVIDIA / "cu13/lib/libnvrtc.so.13"),
        str(NVIDIA / "nccl/lib/libnccl.so.2"),
        "2.29.7",
    ]

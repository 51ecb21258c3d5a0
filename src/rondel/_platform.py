"""Importing this module fails on a system that Rondel does not support."""

import platform

if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
    raise ImportError(
        f"Rondel supports Linux on x86-64 and aarch64; this is {platform.system()} on "
        f"{platform.machine()}. On macOS or Windows, run it in a Linux container or under WSL 2."
    )

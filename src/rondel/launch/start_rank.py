"""The script that mpirun starts for each rank. It runs `rank_wrapper`.

The script skips `rondel/__init__.py`. NumPy would take longer to import than all the rest, and
would start a thread for every core before the rank has been bound to its own.
"""

import os
import sys
from types import ModuleType

if __name__ == "__main__":
    sys.modules["rondel"] = ModuleType("rondel")
    sys.modules["rondel"].__path__ = [os.path.dirname(os.path.dirname(__file__))]
    from rondel.launch import rank_wrapper

    sys.exit(rank_wrapper.main(sys.argv[1:]))

"""With this folder on PYTHONPATH, a Python can neither find nor import mpi4py."""

import sys

sys.modules["mpi4py"] = None

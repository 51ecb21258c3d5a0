import sys
from pathlib import Path

import pytest

# `make test-all` installs TensorFlow there.
TENSORFLOW = Path(sys.prefix) / "tensorflow"


@pytest.fixture
def variables_for():
    """`variables_for(name)` gives a job that framework, or Keras on it. One name is "keras2"."""

    def variables(name):
        if name in ("jax", "torch"):
            return {"KERAS_BACKEND": name}
        if not TENSORFLOW.exists():
            pytest.skip("`make test-all` installs TensorFlow")
        found = {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": TENSORFLOW, "TF_CPP_MIN_LOG_LEVEL": 3}
        return found | ({"TF_USE_LEGACY_KERAS": 1} if name == "keras2" else {})

    return variables

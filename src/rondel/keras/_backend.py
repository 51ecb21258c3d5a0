"""Chooses the Keras that `tf.keras` stands for, and the framework that it runs on."""

import importlib
import os
from pathlib import Path
from typing import Any

from rondel import _core, _extras
from rondel._functional.collectives import Collectives

_IS_LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
_PACKAGE = "tf_keras" if _IS_LEGACY else "keras"
_extras.require("keras", _PACKAGE)
keras: Any = importlib.import_module(_PACKAGE)
IS_KERAS_2 = keras.__version__.startswith("2.")
BACKEND = keras.backend.backend()

if BACKEND not in ("jax", "tensorflow", "torch"):
    raise ImportError(
        f"Keras's {BACKEND} back end cannot train. Set KERAS_BACKEND to jax, tensorflow or torch."
    )
COLLECTIVES: Collectives = importlib.import_module(f"rondel._frameworks.{BACKEND}").COLLECTIVES
FRAMEWORK = COLLECTIVES.framework

_core.skip_frames_in(f"{Path(keras.__file__).parent}/")

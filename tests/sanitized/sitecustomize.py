"""Makes a Python with this folder on its path load the core that SANITIZED_CORE names."""

import importlib.util
import os
import sys


class SanitizedCore:
    def find_spec(self, name, path=None, target=None):
        if name != "rondel._core":
            return None
        return importlib.util.spec_from_file_location(name, os.environ["SANITIZED_CORE"])


sys.meta_path.insert(0, SanitizedCore())

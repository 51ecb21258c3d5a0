"""A pytest plugin that keeps, of the cases under tests/ranks, those that suit a layout of GPUs.

`--layout` overrides the layouts that a case names, but some cases hold only at those.
"""

import pytest


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = filter(_suits, items)


def _suits(item: pytest.Item) -> bool:
    layout = getattr(item, "layout", None)
    if layout is None:
        return True
    # A rehearsal runs the cases that a real GPU would, and none of the stand-in's own.
    if (kinds := item.get_closest_marker("gpu")) and "cuda" not in kinds.args:
        return False
    own = item.get_closest_marker("layouts")
    if own is None or item.path.name.startswith("test_gpu_"):
        return True
    return layout.ranks in {layout.parse(name).ranks for name in own.args}

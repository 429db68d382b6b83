import pytest

from pcp_core.engine import extension_plan, primitives


@pytest.fixture(params=["small", "large"])
def map_size(request, monkeypatch):
    """Lower the size thresholds, so that small inputs also cover the code paths for large ones."""
    if request.param == "large":
        monkeypatch.setattr(primitives, "MAX_SMALL_SIZES", {True: -1, False: -1})
        monkeypatch.setattr(extension_plan, "_MAX_SLAB_FRACTION", 99)

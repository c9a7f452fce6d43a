import pytest

from moe_lightning.kernels.native import library


@pytest.fixture(params=["compiled", "torch"])
def each_kernel_set(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(library, "LIBRARY", None)

import pytest

from tests.devices.accelerated import DEVICE, KIND


@pytest.fixture(params=["like CUDA", "like MPS"] if KIND == "fake" else ["CUDA"])
def device(request, monkeypatch):
    if request.param != "like MPS":
        return DEVICE
    from tests.devices.fake import backend

    backend.like_mps(monkeypatch)
    return "fake:0"

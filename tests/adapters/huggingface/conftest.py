import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """TRL reports each trainer that is built to the hub."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

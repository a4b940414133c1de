import pytest


@pytest.fixture(scope="package", autouse=True)
def _offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb-home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_MODE", "offline")
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(home))
        # Unlike MLflow's databases, its file store keeps a point that is sent twice.
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        yield

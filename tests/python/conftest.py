import functools

import pytest
from huggingface_hub import constants

from support.fake_hub import Hub
from support.running import skip_without_gpu


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """TRL would report each trainer to the hub."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(params=["cpu", pytest.param("cuda", id="gpu")])
def device(request):
    if request.param == "cuda":
        skip_without_gpu()
    return request.param


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of the checkpoint that a function makes. Tests share it, and must not change it."""
    return functools.cache(lambda make: make().save(tmp_path_factory.mktemp("model")))


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """It stands in for the Hugging Face hub, with an empty cache."""
    with Hub(monkeypatch, tmp_path_factory.mktemp("cache")) as server:
        yield server

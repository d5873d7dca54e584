import pytest


@pytest.fixture(params=["state.safetensors", "state"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state.safetensors"

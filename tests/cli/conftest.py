import pytest

from tests.commands import network, saved


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, which holds in.onnx."""
    monkeypatch.chdir(tmp_path)
    saved(network(), tmp_path / "in.onnx")
    return tmp_path

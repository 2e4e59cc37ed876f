import pytest


@pytest.fixture(autouse=True)
def work(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCAT_WORK", str(tmp_path / "work"))

import pytest

from support.gates import flags_from
from support.proxy import Model, in_thread, proxied


@pytest.fixture
def model():
    with in_thread(Model().listening()) as model:
        yield model


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def client(model, out):
    with proxied(model.url, out) as client:
        yield client


@pytest.fixture
def cascade(tmp_path):
    """It flags every episode after its second turn."""
    flags_from(2).cascade.save(path := tmp_path / "cascade.json")
    return path


@pytest.fixture
def aborting(cascade):
    return {"cascade": cascade, "gate": {"mode": "abort", "audit_probability": 1e-9}}

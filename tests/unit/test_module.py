"""Which modules the driver is asked to load."""

import contextlib
import itertools

import pytest

from hybrid_ep.jit import Module, module


@pytest.fixture
def loaded(monkeypatch):
    """The handles that a stand-in for the driver holds."""
    handles, numbers = set(), itertools.count(1)

    def call(name, argument):
        assert name == "cuModuleLoadData"
        handles.add(handle := next(numbers))
        return handle

    monkeypatch.setattr(module, "call", call)
    monkeypatch.setattr(module, "on_device", contextlib.nullcontext)
    monkeypatch.setattr(module, "_IDLE", {})
    return handles


def test_a_closed_module_serves_the_next_load(loaded):
    for _ in range(3):
        Module(b"code", 0).close()
    assert loaded == {1}


def test_a_reused_module_has_one_user_with_the_same_code_and_gpu(loaded):
    first = Module(b"code", 0)
    first.close()
    first.close()
    others = [Module(b"other", 0), Module(b"code", 1)]
    twins = [Module(b"code", 0) for _ in range(2)]
    assert [one.handle for one in (first, *others, *twins)] == [0, 2, 3, 1, 4]

"""Which modules the driver is asked to load and unload."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest

from hybrid_ep.jit import Module, module


@pytest.fixture
def loaded(monkeypatch):
    """The handles that a stand-in for the driver holds."""
    handles, numbers = set(), itertools.count(1)

    def call(name, argument):
        if name == "cuModuleUnload":
            return handles.remove(argument)
        handles.add(handle := next(numbers))
        return handle

    monkeypatch.setattr(module, "call", call)
    monkeypatch.setattr(module, "api", lambda: SimpleNamespace(CUmodule=int))
    monkeypatch.setattr(module, "on_device", contextlib.nullcontext)
    monkeypatch.setattr(module, "_IDLE", {})
    return handles


def test_a_module_is_unloaded_unless_it_is_for_reuse(loaded):
    Module(b"code", 0).unload()
    assert not loaded
    for _ in range(3):
        Module(b"code", 0, reuse=True).unload()
    assert loaded == {2}


def test_a_reused_module_has_one_user_with_the_same_code_and_gpu(loaded):
    first = Module(b"code", 0, reuse=True)
    first.unload()
    first.unload()
    others = [Module(b"other", 0, reuse=True), Module(b"code", 1, reuse=True), Module(b"code", 0)]
    twins = [Module(b"code", 0, reuse=True) for _ in range(2)]
    assert [one.handle for one in (first, *others, *twins)] == [0, 2, 3, 4, 1, 5]

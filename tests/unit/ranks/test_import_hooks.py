"""Callbacks that run when a module is imported."""

import importlib
import sys

import pytest

from rankrun.inrank import import_hooks


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    (tmp_path / "hooked.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(import_hooks, "_callbacks", {})
    yield "hooked"
    sys.modules.pop("hooked", None)


def test_callbacks_run_in_order_after_the_import_which_keeps_its_own_loader(module_name):
    calls = []
    for label in "ab":
        import_hooks.after_import(
            module_name, lambda module, label=label: calls.append((label, module.VALUE))
        )
    assert calls == []
    module = importlib.import_module(module_name)
    assert calls == [("a", 1), ("b", 1)]
    assert type(module.__loader__).__name__ == "SourceFileLoader"


def test_a_callback_runs_at_once_for_a_module_that_is_already_imported(module_name):
    module, calls = importlib.import_module(module_name), []
    import_hooks.after_import(module_name, calls.append)
    assert calls == [module]

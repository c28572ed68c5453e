import importlib
import sys

import pytest

from actserve_evaluation.environments.source_files import source_files
from actserve_evaluation.environments.user_code import find_function, forget_edited_files, fresh_function

PROJECT = "helper.py", "deeper.py", "unrelated.py", "levels/__init__.py", "levels/one.py", "lib/maps.py"


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("import os, numpy", []),
        ("import helper", ["helper.py", "deeper.py"]),
        ("def step():\n    from levels import one", ["levels/__init__.py", "levels/one.py"]),
        ("register('Shop-v0', entry_point='levels.one:Shop')", ["levels/__init__.py", "levels/one.py"]),
        ("import sys\nsys.path.append('lib')\nimport maps", ["lib/maps.py"]),
        ("importlib.import_module(name)", PROJECT[:-1]),
    ],
)
def test_it_finds_what_a_file_may_import_and_nothing_else(tmp_path, code, found):
    for name in PROJECT:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("import deeper" if name == "helper.py" else "")
    (tmp_path / "shop.py").write_text(code)
    first, *others = source_files([tmp_path / "shop.py"])
    assert first == tmp_path / "shop.py"
    assert sorted(others) == sorted(tmp_path / name for name in found)


@pytest.fixture
def helper(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "edited_helper.py"
    sys.modules.pop("edited_helper", None)


@pytest.mark.parametrize("imported_before", [False, True])
def test_an_edit_is_run_whoever_imported_the_file_and_whenever(helper, imported_before):
    (helper.parent / "shop.py").write_text("def price():\n    import edited_helper\n    return edited_helper.PRICE")
    helper.write_text("PRICE = 1")
    if imported_before:
        importlib.import_module("edited_helper")
    for price in 1, 2:
        helper.write_text(f"PRICE = {price}")
        forget_edited_files()
        assert find_function(f"{helper.parent}/shop.py:price")() == price


def test_a_fresh_rule_shares_no_helper_even_if_the_program_has_imported_it(helper):
    helper.write_text("seen = []")
    (helper.parent / "rule.py").write_text("from edited_helper import seen\ndef count(): return len(seen)")
    importlib.import_module("edited_helper").seen.append("earlier")
    reference = f"{helper.parent}/rule.py:count"
    assert find_function(reference)() == 1
    assert fresh_function(reference)() == 0

import importlib
import pickle
import sys

import pytest

from support import imports


@pytest.fixture
def load(tmp_path):
    """Write files into a folder, and import the first."""

    def write_and_import(files, folder="mine"):
        for name, source in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(source, "utf-8")
        return imports.import_file(tmp_path / folder / next(iter(files)))

    yield write_and_import
    imports.forget_files()


@pytest.mark.parametrize("name", [*sorted(imports.OWN_NAMES), "metrics", "compare", "helper"])
def test_a_sibling_is_imported_whatever_its_name(name, load):
    ours = sys.modules.get(name)
    grader = (
        f"from {name} import X\nimport middle\ndef later():\n    import {name}\n    return {name}.X"
    )
    module = load({"g.py": grader, "middle.py": f"from {name} import X", f"{name}.py": "X = 7"})
    assert (module.X, module.middle.X, module.later()) == (7, 7, 7)
    assert ours is None or sys.modules[name] is ours


@pytest.mark.parametrize("marker", [{}, {"support/__init__.py": ""}], ids=["bare", "package"])
def test_a_sibling_folder_named_like_ours(marker, load):
    files = {"support/a.py": "from support.b import X", "support/b.py": "X = 7", **marker}
    module = load({"g.py": "import support.a\nfrom support import b", **files})
    assert (module.support.a.X, module.b.X) == (7, 7)


def test_python_and_its_libraries_win_over_siblings_and_folders_of_data(load):
    wrong = dict.fromkeys(["math.py", "numpy.py", "yaml/notes.txt"], "raise SystemExit")
    module = load({"code.py": "import code, math, numpy, yaml", **wrong})
    assert all([module.code.interact, module.math.pi, module.numpy.pi, module.yaml.safe_load])


def test_flatzeros_names_are_found_beside_a_namesake(load):
    source = "from reward import Score, mine"
    module = load({"g.py": source, "reward.py": "from reward import NO_ANSWER\nmine = 7"})
    assert (module.Score, module.mine) == (importlib.import_module("reward").Score, 7)


def test_a_folder_of_data_hides_nothing(load):
    module = load({"g.py": "from config import UserError", "config/mine.yaml": ""})
    assert module.UserError is importlib.import_module("config").UserError


def test_a_grader_sees_patched_builtins(load, monkeypatch):
    source = (
        "def f():\n    found = {}\n    exec('x = input()', found)\n    return found['x'], input()"
    )
    module = load({"g.py": source})
    monkeypatch.setattr("builtins.input", lambda: "5")
    assert module.f() == ("5", "5")


def test_two_folders_keep_their_own_siblings(load):
    modules = [load({"g.py": "import helper", "helper.py": f"X = {x}"}, f"f{x}") for x in (1, 2)]
    assert [module.helper.X for module in modules] == [1, 2]


def test_a_sibling_with_a_free_name_is_an_ordinary_module(load):
    module = load({"g.py": "import helper", "helper.py": "def f(): pass"})
    assert module.helper is importlib.import_module("helper")
    assert b"user_" not in pickle.dumps(module.helper.f)  # so a spawned process can find it


def test_forgetting_leaves_nothing_and_shows_edits(load):
    before = list(sys.path)
    for x in (1, 2):  # of one size, and within a second
        files = {"g.py": "import helper, config", "helper.py": f"X = {x}", "config.py": f"X = {x}"}
        module = load(files)
        assert (x, x) == (module.helper.X, module.config.X)
        imports.forget_files()
    assert (sys.path, "helper" in sys.modules) == (before, False)

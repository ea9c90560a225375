"""Let flat files import each other by bare names, even where those names mean something else.

That serves two folders. Installed, flatzero's `import config` must not find a user's config.py, nor
take the name from it. And a grader's `import config` must find the config.py beside it. In both,
a bare name is turned into a qualified one.
"""

import ast
import builtins
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PREFIX = __name__.removesuffix("support.imports")  # "flatzero.", or nothing in a checkout
PACKAGES = {"grading", "harness", "parallel", "reading", "support"}
OWN_NAMES = PACKAGES | {path.stem for path in ROOT.glob("[!_]*.py")}


def own_import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    """`__import__` for the installed package's modules."""
    first = name.partition(".")[0]
    prefix = PREFIX if first in OWN_NAMES and not level else ""
    found = builtins.__import__(prefix + name, globals, locals, fromlist, level)
    return sys.modules[prefix + first] if prefix and not fromlist else found


def folder_of(name: str) -> Path | None:
    """Where `import name` finds its module or package."""
    is_by_hand = name in sys.modules and getattr(sys.modules[name], "__spec__", None) is None
    spec = None if is_by_hand else importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin).resolve().parents[spec.submodule_search_locations is not None]


class Package(SourceFileLoader):
    """On sys.meta_path, it finds the modules of the installed package. An instance runs one."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(PREFIX) else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if self.is_package(self.name) or any(folder_of(name) != ROOT for name in OWN_NAMES):
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": own_import}
            super().exec_module(module)
        else:  # as in a checkout: flatzero.reward is reward, or there would be two kinds of Score
            sys.modules[self.name] = importlib.import_module(self.name.removeprefix(PREFIX))


class UserFolder:
    """A sibling wins over flatzero's modules, but not over Python's or an installed library."""

    def __init__(self, script: Path) -> None:
        self.script, self.folder = script, script.parent
        self.package = f"user_folder_{id(self)}"  # for siblings whose own names are taken
        self.modules = [self.package]
        self.hashes: dict[str, str] = {}  # of those modules as they were read, by their paths
        self.added = [] if str(self.folder) in sys.path else [str(self.folder)]

    def rename(self, name: str) -> str:
        if name in sys.stdlib_module_names:
            return name
        sibling = PathFinder.find_spec(name, [str(self.folder)])
        is_ours = folder_of(PREFIX + name) == ROOT
        if sibling and not sibling.origin and not any((self.folder / name).rglob("*.py")):
            sibling = None  # a folder of data
        if sibling is None or (is_ours and (name == self.script.stem or self.folder == ROOT)):
            return PREFIX + name if is_ours else name
        usual = folder_of(name) or self.folder
        is_plain = usual == self.folder or usual.name.endswith("-packages") or not sibling.origin
        return name if is_plain and not is_ours else f"{self.package}.{name}"

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        first = name.removeprefix(f"{self.package}.").partition(".")[0]
        own = f"{self.folder / first}.py", f"{self.folder / first}{os.sep}"
        is_near = first not in sys.stdlib_module_names and any(map(os.path.exists, own))
        spec = PathFinder.find_spec(name, path) if is_near else None
        if spec is None or not str(spec.origin).startswith(own):
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = UserFile(name, spec.loader.path, self)
        return spec


class QualifiedImports(ast.NodeTransformer):
    """Rewrites a user's import statements. Other builtins would not do: graders patch `input`."""

    def __init__(self, rename: Callable[[str], str]) -> None:
        self.rename = rename

    def qualified(self, name: str) -> str:
        first, dot, rest = name.partition(".")
        return self.rename(first) + dot + rest

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module and not node.level:
            node.module = self.qualified(node.module)
        return node

    def visit_Import(self, node: ast.Import) -> ast.AST:
        names = []
        for alias in node.names:
            real, first = self.qualified(alias.name), alias.name.partition(".")[0]
            if real == alias.name or alias.asname:
                names.append(ast.alias(real, alias.asname))
            else:  # `import a.b` loads a.b, and then binds a
                names += [ast.alias(real, first), ast.alias(self.rename(first), first)]
        node.names = names
        return node


class UserFile(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: UserFolder) -> None:
        super().__init__(name, path)
        self.folder = folder

    def get_code(self, fullname: str) -> CodeType:
        """Not from bytecode, whose check misses an edit of the same size within a second."""
        text = self.get_data(self.path)
        self.folder.hashes[self.path] = hashlib.sha256(text).hexdigest()
        tree = QualifiedImports(self.folder.rename).visit(ast.parse(text, self.path))
        return self.source_to_code(ast.fix_missing_locations(tree), self.path)

    def exec_module(self, module: ModuleType) -> None:
        self.folder.modules.append(self.name)
        package, _, name = self.name.partition(".")
        if package == self.folder.package and name in OWN_NAMES - PACKAGES:
            # Beside a user's reward.py, `from reward import Score` still means ours.
            ours = importlib.import_module(PREFIX + name)
            vars(module)["__getattr__"] = lambda key: getattr(ours, key)
        super().exec_module(module)


def import_file(path: Path) -> ModuleType:
    """Not under its own name: it may well be called reward.py."""
    if path.parent != ROOT and folder_of(PREFIX + path.stem) == ROOT:
        importlib.import_module(PREFIX + path.stem)  # before its namesake is on the path
    folder = UserFolder(path)
    sys.meta_path.insert(0, folder)
    sys.path += folder.added  # for importlib, pickle and child processes
    sys.modules[folder.package] = ModuleType(folder.package)
    sys.modules[folder.package].__path__ = [str(path.parent)]
    importlib.invalidate_caches()
    loader = UserFile(f"user_grader_{path.stem}", str(path), folder)
    spec: Any = importlib.util.spec_from_loader(loader.name, loader)
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def forget_files() -> None:
    """Undo every `import_file`, so that the next one reads the siblings again too."""
    for folder in [finder for finder in sys.meta_path if isinstance(finder, UserFolder)]:
        sys.meta_path.remove(folder)
        sys.path[:] = [entry for entry in sys.path if entry not in folder.added]
        for name in folder.modules:
            sys.modules.pop(name, None)

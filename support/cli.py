"""From a command line to a checked Config, and from a UserError to one line. Imports no torch.

Every value, in a YAML file or on the command line, arrives as text and is converted by the type
of its setting. So `007`, `off` and `${x}` stay as written wherever text is expected.
"""

import copy
import difflib
import errno
import hashlib
import json
import math
import os
import re
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from config import IN_MEMORY, Config, UserError, check_choice, require, settings, validate
from reading import gym, readers
from support.console import printable

RECIPES = Path(__file__).parent.parent / "configs"
SPECS = {key: spec for key, spec, _ in settings(Config())}
RUN_HEADER = "# Written by flatzero. Pass this file as CONFIG to repeat the run."
MODEL_KEYS = {"model.path", "critic.path", "teacher.path", "reward.model"}
DATA_KEYS = {"data.train", "data.eval"}
CODE_KEYS = {"reward.function", "reward.terms", "rollout.env", "rollout.tools"}  # or built-ins
PATH_KEYS = MODEL_KEYS | DATA_KEYS | CODE_KEYS
# What a config that is merely found beside a model cannot set: only the user can.
GRANTS = {"model.trust_remote_code": "false", "reward.unsafe_code": "false", "out": None}
NULLS = ("", "~", "null")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
USAGE = """\
usage: python {script} [CONFIG ...] [key=value ...]
       torchrun [torchrun flags] {script} [CONFIG ...] [key=value ...]

CONFIG is a YAML file or a recipe. Later ones win, and key=value wins over all. With no CONFIG, or
only an algo/ overlay, the base is tiny. Write lists as [a,b], and null to unset a value.

{recipes}

Settings and their defaults, with what {chosen} makes of them:
"""


def read_command_line(
    args: Sequence[str],
    script: str = "train.py",
    tasks: Collection[str] = (),
    completed: Callable[[Sequence[str]], list[str]] = list,
) -> Config:
    """The config that `args` describe, once `completed`. Exits after --help or on bad input."""
    with plain_errors():
        if "--help" in args or "-h" in args:
            print(help_text([arg for arg in args if arg not in ("--help", "-h")], script, tasks))
            sys.exit(0)
        return checked_config(completed(args), tasks)


def evaluation_arguments(args: Sequence[str]) -> list[str]:
    """Given model.path and no CONFIG, add one: its run's config.yaml, or else `custom`."""
    paths = [arg.removeprefix("model.path=") for arg in args if arg.startswith("model.path=")]
    if not paths or any("=" not in arg or os.path.isfile(arg) for arg in args):
        return list(args)
    saved = run_config_of(paths[-1])
    if saved is None:
        return ["custom", *args]
    words = [str(saved), *(f"{key}={value or ''}" for key, value in GRANTS.items()), *args]
    config, given = load_config(words), {arg.partition("=")[0] for arg in args}
    graders = {"reward.function", "reward.terms"} if config.eval.problem is not None else set()
    for key in sorted(CODE_KEYS - given - graders):  # a typed problem is not graded
        value = value_of(config, key)
        is_in_memory = key == "reward.function" and str(value).startswith(IN_MEMORY)  # not a file
        require(
            is_in_memory or not places_of(key, value),
            f"{saved} names code to run ({key}={value}). If you trust it, pass that file too, as "
            f'in: evaluate.py "{saved}" "model.path={paths[-1]}". Or set {key} yourself',
        )
    return words


def run_config_of(model: str) -> Path | None:
    folder = os.path.expanduser(model)
    # A run's final/ may be a link to another disk, and a link may lead to a run's final/.
    runs = [Path(whole(folder)).parent for whole in (os.path.abspath, os.path.realpath)]
    runs = [run.parent if run.name in ("checkpoints", "finals") else run for run in runs]
    places = [run / "config.yaml" for run in runs]
    return next(filter(is_run_config, places), None) if os.path.isdir(folder) else None


def is_checkpoint(path: str | None) -> bool:
    folder = Path(os.path.expanduser(path or ""))
    return bool(path) and os.path.isdir(folder) and any(folder.glob("rank-*.safetensors"))


def is_run_config(path: Path) -> bool:
    """Whether a run wrote this file: it has the header, in any encoding, or checkpoints nearby."""
    if not path.is_file():
        return False
    headers = map(RUN_HEADER.encode, ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"))
    is_marked = path.name == "config.yaml" and any(path.parent.glob("checkpoints/*/flatzero.json"))
    return is_marked or any(map(path.read_bytes().__contains__, headers))


def as_list(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value] if value else []


def places_of(key: str, value: Any) -> list[str]:
    """The files, folders and hub names in a setting. Built-in code has none."""
    if key in CODE_KEYS:
        return [spec.rpartition(":")[0] for spec in as_list(value) if ":" in spec]
    return as_list(value) if key in PATH_KEYS else []


def portable(key: str, value: Any) -> Any:
    """A setting's value with absolute paths, so that it means the same in any folder."""
    if isinstance(value, list):
        return [portable(key, item) for item in value]
    return absolute(value) if places_of(key, value) else value


def absolute(value: str) -> str:
    path = existing_path(value)
    return os.path.abspath(os.path.expanduser(path)) + value[len(path) :] if path else value


def existing_path(value: str) -> str | None:
    """The part of `value` that exists on disk, without any :function, :subset or @split."""
    if gym.task_of(value) is not None:  # though a checkout of the library may lie here
        return None
    paths = [value, value.rpartition(":")[0], re.split("[:@]", value)[0], value.rpartition("@")[0]]
    return next((path for path in paths if os.path.exists(os.path.expanduser(path))), None)


def without_arguments(spec: str) -> str:
    """Format 1 names a grader in memory as it prints, keys and all. That is never shown again."""
    printed = re.sub(r" at 0x\w+|\n", "", spec.removeprefix(f"{IN_MEMORY}:"))
    opening = r"(functools\.partial\(|(?=<class ))<?(?:(?:function|bound method|class) '?)?"
    found = re.match(opening + r"(?:[\w<>]+\.)*(<lambda>|\w*)", printed)
    if not (found and spec.startswith(IN_MEMORY)):
        return spec
    digest = f"{hashlib.sha256(printed.encode()).hexdigest()[:16]}:" if found[1] else ""
    return f"{IN_MEMORY}:{digest}{found[2]}"


def has_digest(spec: str | None) -> bool:
    return bool(re.match(rf"{IN_MEMORY}:\w+:", spec or ""))


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # If the first rank has the same error, torchrun ends this one before it repeats it.
            time.sleep(5)
        sys.exit(printable("error: " + " ".join(str(error).splitlines())))
    except KeyboardInterrupt as interrupt:  # its argument, if any, is another signal's number
        sys.exit(128 + next(iter(interrupt.args), 2))


def load_config(args: Sequence[str]) -> Config:
    """Apply CONFIG names and files in order, then the key=value pairs."""
    names, overrides = split_arguments(args)
    config, paths = Config(), list(map(find_config, names))
    overlays = [path for path in paths if path.resolve().parent == (RECIPES / "algo").resolve()]
    overlay = f"algo/{overlays[-1].stem}" if overlays else None
    fits: list[dict[str, Any]] = []  # from `under`: applied last, unless a later setting clashes
    for path in paths:
        try:
            tree = parse_yaml(readers.decode(path.read_bytes()))
            require(tree, "it holds no settings")
            under = tree.pop("under", None) if isinstance(tree, dict) else None
            for key, value in flatten(tree):
                assign(config, key, value)
                fits = [fit for fit in fits if key not in fit or path in overlays]
            fits += fits_for(overlay, under or {}, is_recipe=path.parent == RECIPES)
        except (UserError, OSError) as error:
            raise UserError(f"{path}: {getattr(error, 'strerror', error)}") from None
    for override in overrides:
        key, text = override.split("=", 1)
        assign(config, key, parse_override(key, text))
        fits = [fit for fit in fits if key not in fit]
    for fit in fits:
        for key, value in fit.items():
            assign(config, key, value)
    validate(config)
    return config


def fits_for(overlay: str | None, under: Any, is_recipe: bool) -> Iterator[dict[str, Any]]:
    """The settings that a file's `under` gives for this overlay, as one dict for each section.

    A section is applied whole or not at all, because the sizes of a batch depend on each other.
    """
    require(isinstance(under, dict), "under takes lines like `algo/ppo: {optim.lr: 1e-4}`")
    for names, changes in under.items():
        if not is_recipe:  # a recipe may name an overlay that a fork has deleted
            for name in names.split():
                is_overlay = name.startswith("algo/") and name in recipes()
                require(is_overlay, f"under: no overlay is {name}")
        sections, trial = defaultdict[str, dict[str, Any]](dict), Config()
        for key, value in flatten(changes):
            assign(trial, key, value)  # only to check it
            sections[key.partition(".")[0]][key] = value
        if overlay in names.split():
            yield from sections.values()


def checked_config(given: Config | Sequence[str], tasks: Collection[str]) -> Config:
    """A new Config from command-line words, or from a Config that is checked as a file would be."""
    if is_dataclass(given):
        config = Config()
        for key, value in flatten(as_text(given)):
            assign(config, key, value)
        validate(config)
    else:
        require(
            isinstance(given, list | tuple),
            f'config must be a Config, or a list of words like ["tiny", "steps=2"], not {given!r}',
        )
        config = load_config([str(word) for word in given])
    if tasks and config.data.task is not None:
        check_choice("data.task", config.data.task, tasks)
    check_model_path("model.path", config.model.path)
    check_model_path("critic.path", config.critic.path)
    check_model_path("reward.model", config.reward.model)
    return config


def as_text(value: Any) -> Any:
    """A config or a part of one, as `parse_yaml` would give it. Keeps misspelled attributes."""
    if is_dataclass(value):
        return {name: as_text(item) for name, item in vars(value).items()}
    if isinstance(value, list | tuple):
        return [as_text(item) for item in value]
    return None if value is None else str(value)


def split_arguments(args: Sequence[str]) -> tuple[list[str], list[str]]:
    for arg in args:
        require(not arg.startswith("-"), f"unknown option {arg}: write settings as key=value")
    # A path may hold "=" too, as in runs/lr=1e-5/config.yaml. os.path accepts names of any length.
    names = [arg for arg in args if "=" not in arg or os.path.isfile(arg)]
    base = ["tiny"] if all(name.startswith("algo/") for name in names) else []
    return base + names, [arg for arg in args if arg not in names]


def read_options(args: Sequence[str], usage: str, options: Any) -> list[str]:
    """For a command on folders: fill the dataclass `options` from key=value, and list the rest."""
    if not args or "--help" in args or "-h" in args:
        print(usage.strip(), file=sys.stdout if args else sys.stderr)
        sys.exit(0 if args else 2)
    specs, paths = {spec.name: spec for spec in fields(options)}, []
    for arg in args:
        key, is_pair, text = arg.removeprefix("model.").partition("=")  # as train.py spells it
        if os.path.isdir(arg) or not (is_pair or arg.startswith("-")):
            paths.append(arg)
            continue
        require(key in specs, f"{arg} is no folder, nor one of {'=, '.join(specs)}=")
        is_list = get_origin(specs[key].type) is list
        value = parse_yaml(text) if is_list and text.startswith("[") else text or None
        setattr(options, key, convert(key, value, specs[key].type))
    return paths


def recipes() -> list[str]:
    paths = RECIPES.rglob("*.yaml")
    return sorted(path.relative_to(RECIPES).with_suffix("").as_posix() for path in paths)


def find_config(name: str) -> Path:
    for path in (Path(os.path.expanduser(name)), RECIPES / f"{name}.yaml", RECIPES / name):
        if os.path.isfile(path):
            return path
    require(name not in SPECS, f"{name} needs a value: write {name}=VALUE, without spaces")
    raise UserError(f"no config file or recipe named {name!r}. Recipes: {', '.join(recipes())}")


def check_model_path(key: str, path: str | None) -> None:
    """Refuse a missing folder at once. Whether a hub name exists, only the hub can say."""
    if path is None or os.path.isdir(os.path.expanduser(path)):
        return
    is_local = path.startswith((".", "/", "~")) or "\\" in path or ":" in path
    require(not is_local and path.count("/") <= 1, f"{key}: there is no folder {path}")


class TextLoader(yaml.BaseLoader):
    """Reads every scalar but null as text, and refuses a repeated key."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            line = key.start_mark.line + 1
            require(key.value not in keys[:index], f"line {line} repeats the key {key.value}")
        return super().construct_mapping(node, deep)


def parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"bad YAML on line {line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"bad YAML: {error}") from None


def flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    require(tree is None or isinstance(tree, dict), "expected lines of the form `key: value`")
    tree = dict(tree or {})
    if prefix and convert(f"{prefix}reset", tree.pop("reset", "false"), bool):
        # So that an overlay means the same after any base: what it leaves out is at its default.
        tree = as_text(getattr(Config(), prefix.removesuffix("."))) | tree
    for name, value in tree.items():
        key = f"{prefix}{name}"
        is_section = any(known.startswith(f"{key}.") for known in SPECS)
        if is_section and (value is None or isinstance(value, dict)):
            yield from flatten(value, f"{key}.")
        else:
            yield key, value


def parse_override(key: str, text: str) -> Any:
    if key in SPECS and get_origin(SPECS[key].type) is list and text.startswith("["):
        try:
            return parse_yaml(text)
        except UserError:
            raise UserError(f'{key}: {text!r} is no list. Write it as ["a","b"]') from None
    return None if text in NULLS else text


def assign(config: Config, key: str, value: Any) -> None:
    if key not in SPECS:
        raise UserError(f"unknown setting {key!r}. {suggestion(key)}")
    *sections, name = key.split(".")
    value = convert(key, value, SPECS[key].type)
    if key == "reward.function" and value:
        value = without_arguments(value)
    setattr(reduce(getattr, sections, config), name, value)


def value_of(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def with_values(config: Config, values: dict[str, Any]) -> Config:
    config = copy.deepcopy(config)
    for key, value in values.items():
        assign(config, key, as_text(value))
    return config


def suggestion(key: str) -> str:
    name = key.rsplit(".", 1)[-1]
    close = (
        [known for known in SPECS if known.startswith(f"{key}.")]
        or [known for known in SPECS if known.endswith(f".{name}") or known == name]
        or difflib.get_close_matches(key, SPECS, n=1)
    )
    return f"Did you mean {' or '.join(close)}?" if close else "--help lists the settings."


def convert(key: str, value: Any, kind: Any) -> Any:
    """`value` (text, None or a list of them) as the type `kind`."""
    options = get_args(kind)
    if get_origin(kind) is list:
        items = value if isinstance(value, list) else [] if value is None else [value]
        return [convert(key, item, options[0]) for item in items]
    if type(None) in options:
        return None if value is None else convert(key, value, options[0])
    require(value is not None, f"{key} needs a value")
    require(isinstance(value, str), f"{key} takes one value; put text with [ or {{ in quotes")
    if get_origin(kind) is Literal:
        check_choice(key, value, options)
        return value
    try:
        converted = BOOLEANS[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"{key} must be {expected}, not {value!r}") from None
    require(kind is not float or math.isfinite(converted), f"{key} must be finite, not {value}")
    return converted


def help_text(args: Sequence[str], script: str, tasks: Collection[str]) -> str:
    chosen = " ".join(args) or "tiny"
    listed = textwrap.fill("Recipes: " + ", ".join(recipes()), 96)
    lines = [USAGE.format(script=script, recipes=listed, chosen=chosen)]
    values = {key: value for key, _, value in settings(load_config(args))}
    for key, spec, default in settings(Config()):
        changed = f"   ({chosen}: {json.dumps(values[key])})" if values[key] != default else ""
        text = spec.metadata["text"]
        choices = get_args(spec.type) if get_origin(spec.type) is Literal else ()
        options = tasks if key == "data.task" else choices
        if options:
            text += f". One of: {', '.join(options)}"
        lines.append(f"  {key}={json.dumps(default)}{changed}")
        lines.append(textwrap.indent(textwrap.fill(text, 90), " " * 6))
    return "\n".join(lines)

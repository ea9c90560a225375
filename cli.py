"""From a command line to a checked Config, and from a UserError to one line. Imports no torch.

Every value, in a YAML file or on the command line, arrives as text and is converted by the type
of its setting. So `007`, `off` and `${x}` stay as written wherever text is expected.
"""

import difflib
import errno
import json
import math
import os
import sys
import textwrap
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from config import Config, UserError, require, settings
from validation import validate

RECIPES = Path(__file__).parent / "configs"
SPECS = {key: spec for key, spec, _ in settings(Config())}
RUN_HEADER = "# Written by flatzero. Pass this file as CONFIG to repeat the run."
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


def read_command_line(args: Sequence[str], script: str = "train.py") -> Config:
    """The config that `args` describe. Exits after --help or on bad input."""
    with plain_errors():
        if "--help" in args or "-h" in args:
            print(help_text([arg for arg in args if arg not in ("--help", "-h")], script))
            sys.exit(0)
        config = load_config(args)
        check_model_path("model.path", config.model.path)
        check_model_path("critic.path", config.critic.path)
        check_model_path("reward.model", config.reward.model)
        return config


def evaluation_arguments(args: Sequence[str]) -> list[str]:
    """With no CONFIG, a model in a run folder has that run's settings, and others have `custom`."""
    paths = [arg.removeprefix("model.path=") for arg in args if arg.startswith("model.path=")]
    if not paths or any("=" not in arg or os.path.isfile(arg) for arg in args):
        return list(args)
    saved = run_config_of(paths[-1])
    return [str(saved or "custom"), *args]


def run_config_of(model: str) -> Path | None:
    folder = os.path.expanduser(model)
    saved = Path(os.path.abspath(folder)).parent / "config.yaml"
    return saved if os.path.isdir(folder) and is_run_config(saved) else None


def is_run_config(path: Path) -> bool:
    return path.is_file() and RUN_HEADER.encode() in path.read_bytes()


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


def printable(text: str) -> str:
    """Spell out what a terminal would obey (a model can write escape codes) or cannot encode."""
    text = "".join(
        ascii(char)[1:-1] if unicodedata.category(char) == "Cc" and char not in "\n\t" else char
        for char in text
    )
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def load_config(args: Sequence[str]) -> Config:
    """Apply CONFIG names and files in order, then the key=value pairs."""
    names, overrides = split_arguments(args)
    config = Config()
    for name in names:
        path = find_config(name)
        try:
            tree = parse_yaml(read_text(path))
            require(tree, "it holds no settings")
            for key, value in flatten(tree):
                assign(config, key, value)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    for override in overrides:
        key, text = override.split("=", 1)
        assign(config, key, parse_override(key, text))
    validate(config)
    return config


def split_arguments(args: Sequence[str]) -> tuple[list[str], list[str]]:
    for arg in args:
        require(not arg.startswith("-"), f"unknown option {arg}: write settings as key=value")
    # A path may hold "=" too, as in runs/lr=1e-5/config.yaml. os.path accepts names of any length.
    names = [arg for arg in args if "=" not in arg or os.path.isfile(arg)]
    base = ["tiny"] if all(name.startswith("algo/") for name in names) else []
    return base + names, [arg for arg in args if arg not in names]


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


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        # Windows PowerShell writes UTF-16, and Notepad may put a mark before UTF-8.
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"line {line} is not UTF-8: save the file as UTF-8") from None
    except OSError as error:
        raise UserError(error.strerror) from None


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
    for name, value in (tree or {}).items():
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
    setattr(reduce(getattr, sections, config), name, convert(key, value, SPECS[key].type))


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
        require(value in options, f"{key} must be one of {', '.join(options)}, not {value!r}")
        return value
    try:
        converted = BOOLEANS[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"{key} must be {expected}, not {value!r}") from None
    require(kind is not float or math.isfinite(converted), f"{key} must be finite, not {value}")
    return converted


def help_text(args: Sequence[str], script: str) -> str:
    chosen = " ".join(args) or "tiny"
    listed = textwrap.fill("Recipes: " + ", ".join(recipes()), 96)
    lines = [USAGE.format(script=script, recipes=listed, chosen=chosen)]
    values = {key: value for key, _, value in settings(load_config(args))}
    for key, spec, default in settings(Config()):
        changed = f"   ({chosen}: {json.dumps(values[key])})" if values[key] != default else ""
        text = spec.metadata["text"]
        for kind in (spec.type, *get_args(spec.type)):
            if get_origin(kind) is Literal:
                text += f". One of: {', '.join(get_args(kind))}"
        lines.append(f"  {key}={json.dumps(default)}{changed}")
        lines.append(textwrap.indent(textwrap.fill(text, 90), " " * 6))
    return "\n".join(lines)

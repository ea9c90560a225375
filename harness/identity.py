"""What makes a run that run: its settings, and the contents of its inputs, never their paths.

Every question of sameness is asked here: may this folder resume, is its result the answer to this
command, do all ranks read the same, and does a file found elsewhere stand for one that is gone.
Imports no torch, unless a model must be compared with a checkpoint of format 1.
"""

import itertools
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import data
from config import IN_MEMORY, Config, UserError, require, settings
from harness import contents, records
from reading import readers
from support import cli
from support.cli import CODE_KEYS, DATA_KEYS, MODEL_KEYS, PATH_KEYS, as_list, places_of, value_of
from support.console import say

MOST_PLACES = 50  # that are tried for one setting

Marks = dict[str, str]  # digests, each under a setting and any part of it: "model.path weights"


# --- Contents -------------------------------------------------------------------------------------
def marks_of(config: Config, keys: Iterable[str], run: Path | None = None) -> Marks:
    """`run` holds the tiny model, once that has been made."""
    marks = {}
    for key in keys:
        value = value_of(config, key)
        if key == "model.path" and value is None and run and (run / "init").is_dir():
            value = str(run / "init")
        try:
            if key in DATA_KEYS:
                marks[key] = readers.digest(value, "train" if key == "data.train" else "test")
            elif key in MODEL_KEYS and value:
                marks |= {f"{key} {part}": own for part, own in contents.of_model(value).items()}
            elif key in CODE_KEYS and (places := places_of(key, value)):
                marks[f"{key} code"] = mark_of_code(places)
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
    return marks


def mark_of_code(places: list[str]) -> str:
    if places[0].startswith(IN_MEMORY):  # its name holds its digest
        return places[0].removeprefix(f"{IN_MEMORY}:")
    files = [Path(place).expanduser().resolve() for place in places]
    for file in files:
        require(file.is_file(), f"there is no file {file}")
    return contents.of_code(files)


def recorded(run: Path, marker: records.Record) -> Marks:
    """Format 1 has one mark for a whole model, and one for all code, in provenance.jsonl."""
    marks = {name: text[-16:] for name, text in marker.get("data", {}).items()}
    starts = records.read_lines(run / records.PROVENANCE) if marker.get("format") == 1 else []
    for line in starts:
        if line.get("step", 0) < marker["step"] and "graders" in line:
            marks |= dict.fromkeys(CODE_KEYS, line["graders"])
    return marks


def differences(config: Config, key: str, before: Marks, now: Marks) -> list[str] | None:
    """The names of the marks of this setting that differ. None if `before` has none for it."""
    own = [name for name in before if name.partition(" ")[0] == key]
    is_of_format_1 = own == [key] and key not in DATA_KEYS  # it names no part
    if is_of_format_1:
        mark = mark_of_format_1(config, key)
        return None if mark is None else own * (mark != before[key])
    return [name for name in own if now.get(name, before[name]) != before[name]] if own else None


def mark_of_format_1(config: Config, key: str) -> str | None:
    path = value_of(config, key)
    if key in CODE_KEYS:
        has_files = any(not place.startswith(IN_MEMORY) for place in places_of(key, path))
        return records.hash_of_graders(config) if has_files else None
    from harness import loading, tiny  # which import torch

    source = reader = loading.Source.of(config, key, path)
    if key == "teacher.path":  # it was marked with the policy's tokenizer
        if config.model.path is None:
            return loading.fingerprint(source, tiny.tokenizer_for(config))
        reader = loading.Source.of(config, "model.path", config.model.path)
    return loading.fingerprint(source, loading.load_tokenizer(reader))


# --- A folder against a command -------------------------------------------------------------------
def check_settings(config: Config, folder: Path, is_finished: bool = False) -> None:
    """Refuse a folder that holds another run, or files that this run would overwrite."""
    saved = folder / "config.yaml"
    if not cli.is_run_config(saved):
        taken = [name for name in records.ENTRIES if (folder / name).exists()]
        require(not taken, f"out: {folder} holds {', '.join(taken)} but no run: choose another")
        return
    before, marker = records.config_as_trained(folder), records.newest_marker(folder)
    if marker and "settings" not in marker:
        # The user may have to turn off what b975e4d did not read.
        before.data.columns = reading_as_begun(config, before)["data.columns"]
    config = cli.with_values(config, reading_as_begun(config, before))
    changes = []
    for key, spec, value in settings(config):
        is_held = spec.metadata["has_effect"] if is_finished else not spec.metadata["may_change"]
        was = value_of(before, key)
        if is_held and key != "steps" and without_paths(key, was) != without_paths(key, value):
            changes.append(f"{key} was {was!r}, is now {value!r}")
    for key in sorted(DATA_KEYS):
        was, names = (data.short_names(value_of(own, key)) for own in (before, config))
        if config.reward.sources and names != was:
            changes.append(f"the sources of {key} were {was}, are now {names}")
    require(
        not changes,
        f"{folder} holds a run with other settings ({'; '.join(changes)}). Choose another out, "
        f"or pass {saved} as CONFIG, with no edits to those, to resume that run",
    )


def without_paths(key: str, value: Any) -> Any:
    if key in CODE_KEYS:  # a built-in's name, or that of a user's function
        return [(":" in spec, spec.rpartition(":")[2]) for spec in as_list(value)]
    return bool(value) if key in PATH_KEYS else value


def check_contents(
    config: Config, folder: Path, now: Marks, grader: Any, is_finished: bool = False
) -> None:
    """Refuse inputs that are not the run's. Until it is finished, its code may be mended."""
    marker = records.newest_marker(folder)
    if not marker:
        return
    before, marks, changes = records.config_as_trained(folder), recorded(folder, marker), []
    for key in sorted(PATH_KEYS):
        was, value = value_of(before, key), value_of(config, key)
        changed = differences(config, key, marks, now)
        if changed is None and key == "reward.function" and cli.has_digest(was):
            # Of format 1, where that is a digest of how the grader printed.
            changed = [key] * (cli.without_arguments(f"{IN_MEMORY}:{grader!s:.300}") != was)
        is_in_place = all(map(is_same_place, places_of(key, was), places_of(key, value)))
        if changed and (is_finished or key not in CODE_KEYS or not is_in_place):
            changes += changed
        elif changed is None and not is_in_place:
            changes.append(f"{key} (it was {was})")
        elif changed is None and places_of(key, value):
            say(f"warning: {folder} does not record what {key} held, so that is not compared")
    kind = "finished run" if is_finished else "run"
    require(
        not changes,
        f"{folder} holds a {kind} on other inputs. These differ: {', '.join(changes)}. Choose "
        f"another out, or name the originals, as {folder / 'config.yaml'} does"
        + (". The values that a grader holds count as its code" if grader else ""),
    )


def is_same_place(before: str, now: str) -> bool:
    """Or one that the user has named for a place that is gone."""
    if before.startswith(IN_MEMORY):
        return now.startswith(IN_MEMORY)
    return is_gone(before) or cli.absolute(before) == cli.absolute(now)


def is_gone(path: str) -> bool:
    return os.path.isabs(path) and not cli.existing_path(path)


def as_begun(config: Config, folder: Path) -> dict[str, Any]:
    """The settings that a resume takes from its run, so that it destroys and changes nothing."""
    marker = records.newest_marker(folder)
    before = records.config_as_trained(folder) if marker else Config()
    taken: dict[str, Any] = {"save.keep": config.save.keep or before.save.keep or records.KEEP}
    taken |= reading_as_begun(config, before)
    return taken | moved(config, MODEL_KEYS, recorded(folder, marker))


def reading_as_begun(config: Config, before: Config) -> dict[str, Any]:
    """A release's run keeps its rows and adapters under its command: see records.with_settings."""
    now, then = config.data, before.data
    is_released = set(records.ONCE_UNREAD[:-2]) <= set(then.columns)
    unread = [entry for entry in then.columns if is_released and entry in records.ONCE_UNREAD]
    lists = then.list_answers if is_released and now.list_answers == "auto" else now.list_answers
    return {
        "data.train_on_eval": now.train_on_eval or then.train_on_eval,
        "data.list_answers": lists,
        "data.columns": records.with_off(now.columns, unread),
        "eval.per_source": config.eval.per_source and before.eval.per_source,
        "lora.peft_targets": config.lora.peft_targets or before.lora.peft_targets,
    }


def known_moves(config: Config, folder: Path) -> dict[str, Any]:
    """Where this very command has already led the run to an earlier model of another."""
    before = records.config_as_trained(folder)
    others = {key: elsewhere(value_of(config, key) or "") for key in MODEL_KEYS}
    was = {key: value_of(before, key) for key in MODEL_KEYS}
    return {key: was[key] for key in MODEL_KEYS if was[key] in map(cli.absolute, others[key])}


def check_ranks(everyone: Sequence[Marks], config: Config) -> None:
    """A grader in memory may well hold what is its rank's own, such as a device."""
    own = "reward.function code" if str(config.reward.function).startswith(IN_MEMORY) else None
    first = everyone[0]
    for rank, marks in enumerate(everyone):
        differing = [name for name in marks if name != own and marks[name] != first.get(name)]
        require(
            not differing,
            f"rank {rank} reads other inputs than rank 0. These differ: {', '.join(differing)}",
        )


# --- Inputs that have moved -----------------------------------------------------------------------
def elsewhere(path: str) -> list[str]:
    """Where its contents may be now: under this folder, or among its run's earlier models."""
    parts = Path(path).parts if is_gone(path) else ()
    tails = [str(Path(*parts[first:])) for first in range(1, len(parts))]
    found = list(filter(cli.existing_path, tails))
    for place in [path, *found]:
        folder = Path(place).expanduser()
        if folder.name == "final":
            found += map(str, sorted(folder.parent.glob(f"{contents.FINALS}/*")))
    return found


def find(config: Config, key: str, marks: Marks, *more: Any) -> Any:
    """A value for the setting that has the recorded contents; else None. `more` are tried last."""
    value = value_of(config, key)
    choices = itertools.product(*([path, *elsewhere(path)] for path in as_list(value)))
    places = [list(paths) for paths in itertools.islice(choices, MOST_PLACES)]
    for number, paths in enumerate([*places, *map(as_list, more)]):
        trial = cli.with_values(config, {key: paths if isinstance(value, list) else paths[0]})
        with suppress(UserError, OSError):
            changed = differences(trial, key, marks, marks_of(trial, [key]))
            if changed == [] or (changed is None and number == 0):
                return value_of(trial, key)
    return None


def moved(config: Config, keys: Iterable[str], marks: Marks) -> dict[str, Any]:
    """New values for the settings whose recorded contents are elsewhere now."""
    found: dict[str, Any] = {}
    for key in sorted(keys):
        value = value_of(config, key)
        others = [other for path in as_list(value) for other in elsewhere(path)]
        place = find(cli.with_values(config, found), key, marks) if others and marks else value
        if place not in (None, value):
            say(f"warning: what the run had as {key}={value} is now in {place}")
            found[key] = place
        elif others and any(map(is_gone, as_list(value))):
            say(f"warning: {key}={value} is gone, and {others[0]} is not known to hold the same")
    return found


def with_moved_inputs(words: Sequence[str]) -> list[str]:
    """A command line. If it names a run's config.yaml, with that run's inputs where they are."""
    names, overrides = cli.split_arguments(words)
    saved = cli.find_config(names[-1])
    if not cli.is_run_config(saved):
        return list(words)
    keys = PATH_KEYS.difference(word.partition("=")[0] for word in overrides)
    marks = recorded(saved.parent, records.newest_marker(saved.parent))
    for key, value in moved(cli.load_config(words), keys, marks).items():
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
        words = [*words, f"{key}={text}"]
    return list(words)

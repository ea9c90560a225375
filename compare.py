"""Compare runs over seeds: a table, compare.json, compare.png and compare.pdf. Imports no torch.

    python compare.py runs/study/* out=runs/study    # the first run's group is the baseline

    metric=reply/length   by any logged metric, and not by held-out accuracy
    'labels=[A,"B, C"]'   the groups' names, in the table's order
    step=300              at this step, and not the last that the runs share
    after=0               average a training metric after this step, and not over the last tenth
    reach=0.6             also give the reply tokens that each seed took to reach this value
    source=aime           on one held-out source
    replies=sampled       by avg@k, for runs with eval.samples
    ignore=[steps,a.b]    settings that are not to set groups apart

Runs whose settings differ only in the seed are a group. docs/curves.md explains the interval.
"""

import difflib
import glob
import itertools
import json
import math
import os
import re
import statistics
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib import font_manager, rc_context, rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

import tasks
from config import Config, UserError, require, settings
from harness import records
from harness.records import Record
from support import cli
from support.console import say

FALSE_VERDICTS = 0.05  # the chance of any in a whole table, if no group differs from the first
# These split runs into groups only where the runs would otherwise look like repeats.
TIE_BREAKERS = {key for key, spec in cli.SPECS.items() if not spec.metadata["has_effect"]}
TIE_BREAKERS |= {"code", "own_code", "data.train_on_eval", "eval.every"}
OF_SAMPLED_REPLIES = ["eval.samples", "eval.temperature", "eval.top_p", "eval.top_k"]
AXES = {"step": "Step", "tokens": "Reply tokens", "seconds": "Seconds of training"}
CURVE_POINTS = 25  # at most, of a training metric: each is the mean of a block of steps
# The metrics that are means over the replies in eval/. A user's term may have any name and scale.
OF_REPLIES = re.compile(r"eval/(?:(?!term/)(?P<source>[^/]+)/)?(?P<name>accuracy|reward|avg@\d+)")
SHARES = re.compile(
    r"(?!.*/term/)(.*/)?(accuracy|format|\w+@\d+|share|unscored|cut_off|out_of_turns|slot_use"
    r"|(tied|dropped)_groups|(clip|masked)_fraction)|curriculum/\w+"
)

SIZE = 5.5, 2  # inches, without the legend: as wide as the text of a NeurIPS or ICLR page
STYLE: dict[Any, Any] = {"font.size": 8, "pdf.fonttype": 42}  # TrueType: venues refuse Type 3
STYLE |= {"savefig.bbox": "tight", "savefig.pad_inches": 0.04}  # the page grows with the legend
STYLE |= {"text.parse_math": False, "text.usetex": False}  # a name may have dollar signs
# Okabe and Ito's colours. The counts are coprime, so 20 groups differ in grey too.
COLORS = ["#000000", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
DASHES, MARKERS = ["-", "--", "-.", ":"], "os^vD"
CJK_FONTS = ["Microsoft YaHei", "Arial Unicode MS", "WenQuanYi Micro Hei", "Noto Sans CJK JP"]
STYLE["font.family"] = rcParams["font.family"] + [
    name for name in CJK_FONTS if name in font_manager.get_font_names()
]

Scores = dict[Any, float]  # of one run, by problem


@dataclass
class Options:
    out: str | None = None
    metric: str | None = None
    labels: list[str] = field(default_factory=list)
    step: int | None = None
    after: int | None = None
    reach: float | None = None
    source: str | None = None
    replies: Literal["greedy", "sampled"] = "greedy"
    ignore: list[str] = field(default_factory=list)


@dataclass
class Run:
    folder: Path
    config: Config
    settings: dict[str, Any]  # those that may set it apart
    metric: str
    values: dict[int, float]  # of the metric, at the steps that have it
    spent: dict[int, Record]  # by the end of each step: each of AXES
    provenance: list[Record]
    steps: range = range(0)  # over which it is compared: just one, for a held-out metric
    scores: Scores = field(default_factory=dict)


@dataclass
class Group:
    name: str
    settings: dict[str, Any]  # those in which the groups differ
    runs: dict[int, Run]  # by seed


# --- The interval ---------------------------------------------------------------------------------
@cache
def t_quantile(freedom: int, miss: float) -> float:
    """Student's. With t = sqrt(freedom) tan(a), a has the density cos(a)^(freedom - 1)."""
    angles = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(1 - miss, mass / mass[-1], angles[1:]))


def squared_margin(means: np.ndarray, miss: float) -> float:
    """The square of half the t interval for the mean of `means`, which misses with that chance."""
    count = len(means)
    return t_quantile(count - 1, miss) ** 2 * means.var(ddof=1) / count if count > 1 else 0.0


def paired_margin(differences: np.ndarray, miss: float) -> float:
    """Half the interval for the mean of (seeds, problems), if both were drawn anew.

    The seeds' means and the problems' means each hold the noise of single replies, which must
    count once. A few seeds can also agree by chance, more closely than that noise allows.
    """
    seeds, problems = differences.shape
    by_seed, by_problem = differences.mean(axis=1), differences.mean(axis=0)
    if problems == 1:
        return math.sqrt(squared_margin(by_seed, miss))
    residuals = differences - by_seed[:, None] - by_problem + differences.mean()
    noise = (residuals**2).sum() / ((seeds - 1) * (problems - 1)) / differences.size
    z, t = statistics.NormalDist().inv_cdf(1 - miss / 2), t_quantile(problems - 1, miss)
    of_seeds = max(squared_margin(by_seed, miss), z**2 * noise)
    of_problems = max(squared_margin(by_problem, miss) - t**2 * noise, 0)
    return math.sqrt(of_seeds + of_problems)


def unpaired_margin(first: np.ndarray, second: np.ndarray, miss: float) -> float:
    """As `paired_margin`, for groups with different seeds. Adding three margins errs wide."""
    parts = first.mean(axis=1), second.mean(axis=1), second.mean(axis=0) - first.mean(axis=0)
    return math.sqrt(sum(squared_margin(part, miss) for part in parts))


def difference(
    first: dict[int, Scores], second: dict[int, Scores], groups: int, limit: float = math.inf
) -> Record | None:
    """Second minus first (scores by seed), on the problems that all runs share. None if none."""
    miss = FALSE_VERDICTS / (groups - 1)  # Bonferroni's: each group but the first gets a verdict
    everyone = [*first.values(), *second.values()]
    problems = [problem for problem in everyone[0] if all(problem in own for own in everyone)]
    if not problems:
        return None
    shared = sorted(first.keys() & second.keys())
    is_paired = len(shared) > 1
    a, b = (
        np.array([[own[seed][p] for p in problems] for seed in (shared if is_paired else own)])
        for own in (first, second)
    )
    mean = float(b.mean() - a.mean())
    found: Record = {"mean": mean, "low": None, "high": None, "problems": len(problems)}
    if min(len(a), len(b)) > 1:
        margin = paired_margin(b - a, miss) if is_paired else unpaired_margin(a, b, miss)
        found |= {"low": max(mean - margin, -limit), "high": min(mean + margin, limit)}
    return found | {"paired_seeds": shared if is_paired else []}


# --- Reading runs ---------------------------------------------------------------------------------
def run_folders(paths: list[str], warnings: list[str]) -> list[Path]:
    """Each path is a run or a folder of runs. Whatever else a shell's * matched is skipped."""
    found: dict[Path, Path] = {}
    for given in paths:
        # PowerShell and cmd leave a * as it is.
        pattern = os.path.expanduser(given)
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))
        require(matches, f"there is no folder {given}")
        for path in map(Path, matches):
            inside = sorted(path.iterdir()) if path.is_dir() else []
            runs = [path] if is_run(path) else list(filter(is_run, inside))
            if path.is_dir() and not runs and not (path / "compare.json").exists():
                warnings.append(f"{path} is left out: it holds no config.yaml and metrics.jsonl")
            found |= {run.resolve(): run for run in runs}
    require(found, f"no run is in {', '.join(paths)}: a run has config.yaml and metrics.jsonl")
    return list(found.values())


def is_run(path: Path) -> bool:
    return (path / "config.yaml").is_file() and (path / "metrics.jsonl").is_file()


def is_held_out(metric: str) -> bool:
    return metric.startswith("eval/")


def choose_metric(folder: Path, config: Config, known: set[str], options: Options) -> str:
    names = [options.metric] if options.metric else ["eval/accuracy", "eval/reward"]
    if options.replies == "sampled":
        require(not options.metric, "replies=sampled stands for metric=eval/avg@K: give only one")
        require(config.eval.samples, f"{folder} has no eval.samples")
        names = [f"eval/avg@{config.eval.samples}"]
    if options.source:
        require(is_held_out(names[0]), "source= is for eval/ metrics: try metric=source/NAME/...")
        names = [name.replace("/", f"/{options.source}/", 1) for name in names]
    for name in names:
        if name in known:
            return name
    near = [key for key in sorted(known) if names[0] in key]
    near = near or difflib.get_close_matches(names[0], known, n=5, cutoff=0.3)
    raise UserError(
        f"{folder} has no {names[0]} to compare. Its nearest metrics: {', '.join(near) or 'none'}"
    )


def read_run(folder: Path, options: Options) -> Run:
    config = records.config_as_trained(folder)
    history: dict[int, Record] = defaultdict(dict)
    for line in records.read_lines(folder / "metrics.jsonl"):
        if "step" in line:
            history[line["step"]] |= {k: v for k, v in line.items() if isinstance(v, int | float)}
    metric = choose_metric(folder, config, set().union(*history.values()), options)
    values, spent, tokens, seconds = {}, {}, 0.0, 0.0
    for step, line in sorted(history.items()):
        seconds += line.get("time/step", 0)
        tokens += line.get("time/step", 0) * line.get("time/tokens_per_second", 0)
        spent[step] = {"step": step, "tokens": round(tokens), "seconds": seconds}
        if metric in line:
            values[step] = line[metric]
    left_out = {"seed", "out", *options.ignore}
    if "@" not in metric:
        left_out.update(OF_SAMPLED_REPLIES)
    config.eval.temperature = config.eval.temperature or config.rollout.temperature
    if cli.has_digest(config.reward.function):  # its second half differs with a grader's caches
        config.reward.function = re.sub(r":(\w{8})\w+:", r":\1:", str(config.reward.function))
    starts = records.read_lines(folder / records.PROVENANCE)
    own = {key: value for key, _, value in settings(config) if key not in left_out}
    own["code"] = "+".join(distinct(str(line.get("source")) for line in starts))
    hashes = (str(line.get("own_code") or line.get("graders")) for line in starts)
    own["own_code"] = "+".join(distinct(hashes)) if config.own_code else None
    return Run(folder, config, own, metric, values, spent, starts)


def choose_steps(runs: list[Run], options: Options, warnings: list[str]) -> None:
    """Set `run.steps`. They end at the step asked for, or the last that equally long runs share."""
    held_out, wanted = is_held_out(runs[0].metric), options.step
    require(not held_out or options.after is None, "after= is for training metrics, not for eval/")
    done, logged = ("evaluated", lambda r: r.values) if held_out else ("logged", lambda r: r.spent)
    for run in runs:
        peers = [peer for peer in runs if peer.settings.get("steps") == run.settings.get("steps")]
        shared = set(logged(run)).intersection(*map(logged, peers))
        require(wanted in (None, *logged(run)), f"step: {run.folder} was not {done} at {wanted}")
        require(shared, f"{run.folder} and the other runs were never {done} at the same step")
        last = max(shared) if wanted is None else wanted
        after = last - 1 if held_out else last * 9 // 10 if options.after is None else options.after
        require(held_out or 0 <= after < last, f"after must be from 0 to below the step, {last}")
        run.steps = range(after + 1, last + 1)
        count = sum(step in run.values for step in run.steps)
        where = f"{run.metric} in {count} of the steps {after + 1} to {last}"
        require(count, f"{run.folder} has {where}: choose others with after= and step=")
        if count < len(run.steps):
            warnings.append(f"{run.folder} has {where}, and its mean is over those")
        if wanted is None and max(logged(run)) < run.config.steps:
            why = f"has no last {run.metric}" if run.config.steps in run.spent else "is unfinished"
            warnings.append(f"{run.folder} {why}, so runs are compared at step {last}")


def value_of(run: Run) -> float:
    return statistics.fmean(run.values[step] for step in run.steps if step in run.values)


def curve_of(run: Run, block: int) -> dict[int, float]:
    """The metric's mean over each `block` steps, at the last of them."""
    blocks, last = defaultdict(list), max(run.spent)
    for step, value in run.values.items():
        blocks[min(math.ceil(step / block) * block, last)].append(value)
    return {step: statistics.fmean(own) for step, own in blocks.items() if step in run.spent}


def tokens_to_reach(run: Run, block: int, goal: float, falls: bool) -> float | None:
    """Along straight lines between the curve's points, up to the step compared. None: never."""
    curve = {step: value for step, value in curve_of(run, block).items() if step <= run.steps[-1]}
    points = [(run.spent[step]["tokens"], value) for step, value in curve.items()]
    for (start, old), (end, new) in itertools.pairwise(points[:1] + points):
        if new <= goal if falls else new >= goal:
            return end if new == old else round(start + (end - start) * (goal - old) / (new - old))
    return None


def read_scores(run: Run) -> Scores:
    """Empty if the replies do not give this metric, are gone, or do not add up to the run's figure.

    A problem counts once, however often a file poses it or a run samples it.
    """
    metric = OF_REPLIES.fullmatch(run.metric)
    if not metric:
        return {}
    name = "sampled" if "@" in metric["name"] else "step"
    key = "reward" if metric["name"] == "reward" else "correct"
    found = defaultdict(list)
    for line in records.read_lines(run.folder / "eval" / f"{name}-{run.steps[-1]}.jsonl"):
        is_scored = isinstance(line.get(key), int | float) and "row" in line
        if key == "reward" and line.get("terms") == {}:  # none applied: its 0 is not in the mean
            continue
        if is_scored and metric["source"] in (None, line.get("source")):
            found[identity(line["row"])].append(line[key])
    mean = statistics.fmean(itertools.chain(*found.values())) if found else math.nan
    is_whole = math.isclose(mean, value_of(run), rel_tol=1e-6, abs_tol=1e-6)
    return {problem: statistics.fmean(own) for problem, own in found.items()} if is_whole else {}


def identity(row: Any) -> Any:
    with suppress(UserError, KeyError, TypeError, AttributeError):  # a task of another fork
        return tasks.identity(row)
    return json.dumps(row, sort_keys=True)


# --- Groups ---------------------------------------------------------------------------------------
def distinct(values: Iterable[Any]) -> list[Any]:
    return list({json.dumps(value, sort_keys=True): value for value in values}.values())


def unify_seeded_paths(runs: list[Run]) -> None:
    """Paths that differ only by the run's seed (sft-0/final, sft-1/final) count as one setting.

    Values are compared as JSON, since some are lists of paths.
    """
    for key in sorted(cli.PATH_KEYS):
        with_path = [run for run in runs if run.settings.get(key)]
        texts = [json.dumps(run.settings[key], ensure_ascii=False) for run in with_path]
        seeds: dict[str, set[int]] = defaultdict(set)
        for run, text in zip(with_path, texts, strict=True):
            seeds[text].add(run.config.seed)
        paths = defaultdict(list)  # by pattern
        for path, (seed, *others) in seeds.items():
            if others:  # several seeds share this path
                continue
            for found in re.finditer(rf"(?<![\d.]){seed}(?![^\W_]|\.\d)", path):
                paths[f"{path[: found.start()]}SEED{path[found.end() :]}"].append(path)
        patterns = {path: pattern for pattern, own in paths.items() if own[1:] for path in own}
        for run, text in zip(with_path, texts, strict=True):
            run.settings[key] = json.loads(patterns.get(text, text))


def group_runs(runs: list[Run], warnings: list[str]) -> list[Group]:
    unify_seeded_paths(runs)

    def count_distinct(keys: list[str]) -> int:
        return len(distinct([run.config.seed, *map(run.settings.get, keys)] for run in runs))

    differing = [key for key in runs[0].settings if distinct(r.settings[key] for r in runs)[1:]]
    keys = [key for key in differing if key not in TIE_BREAKERS]
    for key in reversed(differing):
        if count_distinct([*keys, key]) > count_distinct(keys):
            keys.append(key)
    apart = distinct({key: run.settings[key] for key in keys} for run in runs)
    groups = []
    for own in apart:
        alike = [run for run in runs if all(run.settings[key] == own[key] for key in keys)]
        firsts = {run.config.seed: run for run in reversed(alike)}
        for run in alike:
            if (first := firsts[run.config.seed].folder) != run.folder:
                warnings.append(f"{run.folder} is left out: it repeats {first}, seed and all")
        name = name_of(own, apart, alike[0].config)
        groups.append(Group(name, own, dict(sorted(firsts.items()))))
    return groups


def apply_labels(groups: list[Group], labels: list[str]) -> None:
    listed = "; ".join(f"({number}) {group.name}" for number, group in enumerate(groups, 1))
    require(
        len(labels) == len(groups),
        f"labels has {len(labels)} name(s) for {len(groups)} group(s): {listed}. "
        """Quote the whole option, as in 'labels=[GRPO,"DAPO, no KL"]'""",
    )
    for group, text in zip(groups, labels, strict=True):
        is_line = re.fullmatch(r"[^\x00-\x1f]+", text)
        require(is_line, f'labels: {text!r} is no line of text. Within "", write \\ as \\\\')
        group.name = text


def name_of(own: dict[str, Any], everyone: list[dict[str, Any]], config: Config) -> str:
    """A group's settings as key=value words. An overlay's name replaces three or more of algo's."""
    words, shown = [], dict(own)
    algo = [key for key in own if key.startswith("algo.")]
    if len(algo) > 2:
        overlays = (name for name in cli.recipes() if name.startswith("algo/"))
        words = [name for name in overlays if cli.load_config([name]).algo == config.algo][:1]
        defaults = {key: value for key, _, value in settings(Config())}
        shown = {k: v for k, v in own.items() if k not in algo or not (words or v == defaults[k])}
    for key, value in shown.items():
        if key in cli.PATH_KEYS and value:
            paths = [path for other in everyone for path in cli.as_list(other[key])]
            with suppress(ValueError):  # a hub name beside a folder
                shared = os.path.commonpath(map(os.path.dirname, paths)) + os.sep
                short = [path.removeprefix(shared) for path in cli.as_list(value)]
                value = short[0] if isinstance(value, str) else short
        is_word = isinstance(value, str) and re.fullmatch(r"\S+", value)
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        words.append(f"{key}={value if is_word else text}")
    return " ".join(words) or ("algo's defaults" if own else "all runs")


def mismatches(runs: list[Run]) -> list[str]:
    """What, beside their settings, may set the runs apart."""
    lines = [(run, line) for run in runs for line in run.provenance]
    examples: dict[str, dict[str, Path]] = defaultdict(dict)  # by fact, a run with each value
    for run, line in lines:
        for fact, value in facts_of(line).items():
            examples[fact].setdefault(value, run.folder)
    if len(distinct(line.get("source") for _, line in lines)) == 1:  # at whichever commit
        del examples["code"]
    found = [
        f"the runs differ in {fact}: " + "; ".join(sorted(f"{v} in {own[v]}" for v in own))
        for fact, own in examples.items()
        if len(own) > 1
    ]
    for run in runs:
        for step, whose in records.code_changes(run.provenance):
            found.append(f"{whose} changed after step {step} of {run.folder}")
    for key in ("graders", "own_code"):
        known = [(run.config.own_code, line[key]) for run, line in lines if key in line]
        if len(distinct(mark for _, mark in known)) > len(distinct(names for names, _ in known)):
            found.append("the runs differ in the code of their reward functions or tools")
            break
    contents: dict[tuple[str, str], set[str]] = defaultdict(set)  # by mark and path
    for run in runs:
        for name, mark in records.newest_marker(run.folder).get("data", {}).items():
            key = name.partition(" ")[0]
            if key not in cli.CODE_KEYS and (path := cli.value_of(run.config, key)):
                contents[name, str(path)].add(mark[-16:])
    for (name, path), marks in contents.items():
        if len(marks) > 1:
            found.append(f"{name}: several runs name {path}, but what it holds changed")
    if unknown := [run.folder for run in runs if not run.provenance]:
        found.append(f"{len(unknown)} run(s), such as {unknown[0]}, do not record their code")
    return found


def facts_of(line: Record) -> dict[str, str]:
    """Of a line of provenance.jsonl."""
    commit = str(line.get("commit") or "unknown")[:7] + (", edited" if line.get("edited") else "")
    versions = line.get("versions", {})
    return {
        "code": f"{line.get('source')!s:.6} (commit {commit})",
        **{name: str(versions.get(name, "none")) for name in ["python", *records.LIBRARIES]},
        "hardware, and so in their times": f"{line.get('ranks')} x {line.get('device')}",
    }


# --- The report -----------------------------------------------------------------------------------
def compare(paths: list[str], options: Options) -> Record:
    """What compare.json holds."""
    for key in options.ignore:
        require(key in cli.SPECS, f"ignore: unknown setting {key!r}. {cli.suggestion(key)}")
    warnings: list[str] = []
    runs = [read_run(folder, options) for folder in run_folders(paths, warnings)]
    if options.replies == "greedy" and len({run.metric for run in runs}) > 1:  # some lack accuracy
        runs = [read_run(run.folder, replace(options, metric="eval/reward")) for run in runs]
    groups, metric = group_runs(runs, warnings), runs[0].metric
    if options.labels:
        apply_labels(groups, options.labels)
    runs = [run for group in groups for run in group.runs.values()]
    choose_steps(runs, options, warnings)
    result = describe(metric)
    for run in runs:
        run.scores = read_scores(run)
    lacking = [run.folder for run in runs if not run.scores]
    result["interval_over"] = "seeds alone" if lacking else "seeds and problems"
    if lacking and OF_REPLIES.fullmatch(metric):
        warnings.append(
            f"replies in {lacking[0] / 'eval'} are missing or damaged, so the held-out rows may "
            "differ, and intervals leave out the choice of problems"
        )
    if lacking:
        for run in runs:
            run.scores = {"all": value_of(run)}
    if odd := [run for run in runs if run.scores.keys() != runs[0].scores.keys()]:
        shared = len(odd[0].scores.keys() & runs[0].scores.keys())
        warnings.append(
            f"the held-out rows differ: {odd[0].folder} has {len(odd[0].scores)} and "
            f"{runs[0].folder} {len(runs[0].scores)}, with {shared} in common. A difference is "
            "taken on those in common, and the groups' means cannot be compared"
        )
    if alone := sum(len(group.runs) == 1 for group in groups):
        warnings.append(
            f"{alone} group(s) have one seed. Their spread is unknown, so no difference from them "
            "can be told from that seed's luck, however large it is. Run three seeds or more"
        )
    longest = max(max(run.spent) for run in runs)
    result["block"] = 1 if is_held_out(metric) else math.ceil(longest / CURVE_POINTS)
    if (goal := options.reach) is not None:
        require(0 <= goal <= 1 or not result["is_share"], f"reach: {metric} is a share, 0 to 1")
        starts = [next(iter(curve_of(run, result["block"]).values()), goal) for run in runs]
        falls = min(starts) > goal and not re.search(r"(accuracy|reward(/mean)?|@\d+)$", metric)
        result["reach"] = {"goal": goal, "falls": falls}
    result["groups"] = [summarize(group, groups, result, warnings) for group in groups]
    return result | {"warnings": warnings + mismatches(runs)}


def describe(metric: str) -> Record:
    found = OF_REPLIES.fullmatch(metric)
    measure = metric
    if found:
        names = {"accuracy": "greedy accuracy", "reward": "greedy reward"}
        measure = names.get(found["name"], "sampled accuracy")
        measure += f" on {found['source']}" if found["source"] else ""
    is_share = bool(SHARES.fullmatch(metric))
    title = f"Held-out {measure}" if found else metric
    return {"metric": metric, "measure": measure, "title": title, "is_share": is_share}


def summarize(group: Group, groups: list[Group], result: Record, warnings: list[str]) -> Record:
    runs, baseline = list(group.runs.values()), groups[0]
    values = list(map(value_of, runs))
    entry: Record = {"name": group.name, "settings": group.settings}
    entry |= {"first_step": runs[0].steps[0], "step": runs[0].steps[-1]}
    entry |= {"runs": [str(run.folder) for run in runs], "seeds": list(group.runs)}
    entry |= {"values": values, "mean": statistics.fmean(values)}
    entry |= {"std": statistics.stdev(values) if runs[1:] else None, "difference": None}
    changes = {str(run.folder): records.code_changes(run.provenance) for run in runs}
    entry["code_changes"] = {folder: own for folder, own in changes.items() if own}
    if group is not baseline:
        first, second = ({s: run.scores for s, run in g.runs.items()} for g in (baseline, group))
        limit = 1.0 if result["is_share"] else math.inf
        entry["difference"] = found = difference(first, second, len(groups), limit)
        if found and found["low"] is not None and first.keys() != second.keys():
            paired = found["paired_seeds"]
            how = f"rests on the seeds {paired} alone" if paired else "is not paired by seed"
            warnings.append(f"{group.name} has other seeds than the first, so its difference {how}")
    if "reach" in result:
        tokens = [tokens_to_reach(run, result["block"], **result["reach"]) for run in runs]
        never = [seed for seed, own in zip(group.runs, tokens, strict=True) if own is None]
        mean = None if never else statistics.fmean(own or 0 for own in tokens)
        entry["reach"] = {"tokens": tokens, "mean": mean, "never": never}
    curves = [curve_of(run, result["block"]) for run in runs]
    steps = sorted(set(curves[0]).intersection(*curves))
    points = {key: [[run.spent[step][key] for run in runs] for step in steps] for key in AXES}
    points["mean"] = [[own[step] for own in curves] for step in steps]
    curve = {key: list(map(statistics.fmean, own)) for key, own in points.items()}
    curve |= {"low": list(map(min, points["mean"])), "high": list(map(max, points["mean"]))}
    if result["is_share"] and OF_REPLIES.fullmatch(result["metric"]):
        entry |= {"accuracies": values, "accuracy": entry["mean"]}
        curve["accuracy"] = curve["mean"]
    return entry | {"curve": curve}


def table(result: Record) -> str:
    """In Markdown, to paste as it is."""
    scale, digits, level = (100, ".1f", ".1%") if result["is_share"] else (1, ".4g", ".4g")
    heading = "Accuracy" if "accuracy" in result["groups"][0] else "Mean"
    rows = [["Group", "Seeds", "Step", heading, "Std", "Difference", "95% interval", "Verdict"]]
    if reach := result.get("reach"):
        rows[0].append(f"Tokens to {'fall to ' if reach['falls'] else ''}{reach['goal']:{level}}")
    for number, group in enumerate(result["groups"]):
        found, cells = group["difference"], ["", "", "no shared problems" if number else "baseline"]
        if found:
            cells = [f"{scale * found['mean']:+{digits}}", "", "one seed: cannot tell"]
        if found and found["low"] is not None:
            low, high = scale * found["low"], scale * found["high"]
            verdict = "higher" if low > 0 else "lower" if high < 0 else "cannot tell"
            cells[1:] = f"{low:+{digits}} to {high:+{digits}}", verdict
        if reach:
            cells.append(reach_cell(group))
        std = "" if group["std"] is None else f"{scale * group['std']:{digits}}"
        span = " to ".join(map(str, distinct([group["first_step"], group["step"]])))
        own = [str(len(group["seeds"])), span, f"{group['mean']:{level}}", std]
        steps = sorted({step for own in group["code_changes"].values() for step, _ in own})
        mended = f" (code changed after step {', '.join(map(str, steps))})" if steps else ""
        rows.append([group["name"].replace("|", "\\|") + mended, *own, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def reach_cell(group: Record) -> str:
    reach, short = group["reach"], EngFormatter(places=1, sep="")
    pairs = zip(group["seeds"], reach["tokens"], strict=True)
    each = ", ".join(f"seed {seed} never" if own is None else short(own) for seed, own in pairs)
    return each if reach["never"] else f"{each} (mean {short(reach['mean'])})"


@rc_context(STYLE)
def plot(result: Record, out: Path) -> None:
    """Lines are means, and bands run from the lowest seed to the highest."""
    groups = result["groups"]
    figure = Figure(figsize=SIZE, layout="constrained")
    panels = figure.subplots(1, len(AXES), sharey=True)
    for axes, (key, title) in zip(panels, AXES.items(), strict=True):
        looks = zip(groups, *map(itertools.cycle, (COLORS, DASHES, MARKERS)), strict=False)
        for group, color, dashes, marker in looks:
            x, mean, low, high = (group["curve"][name] for name in (key, "mean", "low", "high"))
            marks = {"marker": marker, "markersize": 2.5, "markevery": 1 + len(x) // 10}
            axes.plot(x, mean, dashes, color=color, lw=1, **marks)
            axes.fill_between(x, low, high, color=color, alpha=min(0.15, 0.7 / len(groups)), lw=0)
        axes.set_xlabel(title)
        axes.locator_params("x", nbins=4, integer=key != "seconds")
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if key == "tokens" else "{x:g}")
        axes.grid(color="0.9", lw=0.5)
    panels[0].set_ylabel(textwrap.fill(result["title"], 26))
    if result["is_share"]:
        panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    names = [f"{group['name']:.200} (n\xa0=\xa0{len(group['seeds'])})" for group in groups]
    # Bytes stand for widths, since a CJK letter is as wide as two Latin ones.
    columns = max(1, 88 // (10 + max(len(name.encode()) for name in names)))
    names = [textwrap.fill(name, 76 * len(name) // len(name.encode())) for name in names]
    below: Record = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 0}
    figure.legend(panels[0].lines, names, ncols=columns, handlelength=3, frameon=False, **below)
    for kind, metadata in {"png": None, "pdf": {"CreationDate": None}}.items():
        with records.replacing(out / f"compare.{kind}") as path:
            figure.savefig(path, format=kind, dpi=200, metadata=metadata)


def main(args: list[str]) -> None:
    options = Options()
    paths = cli.read_options(args, __doc__, options)
    require(paths, "name the runs to compare, as in: python compare.py runs/a runs/b out=study")
    result = compare(paths, options)
    mean = "" if is_held_out(result["metric"]) else ", averaged over the steps shown"
    points = ", and differences are in points" if result["is_share"] else ""
    say(f"{result['title']}{mean}. Std is over seeds{points}.")
    say(f"Intervals are over {result['interval_over']}.\n")
    say(table(result) + "\n")
    if len(result["groups"]) > 2:
        say("The intervals are widened so that all of them hold together 19 times in 20.")
    for warning in result["warnings"]:
        say(f"warning: {warning}")
    out = Path(options.out or time.strftime("runs/compare-%Y%m%d-%H%M%S")).expanduser()
    with records.writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        records.write_json(out / "compare.json", result, indent=2)
        plot(result, out)
    say(f"Written: {out / 'compare.json'}, with compare.png and compare.pdf")


if __name__ == "__main__":
    with cli.plain_errors():
        main(sys.argv[1:])

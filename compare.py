"""Compare runs over seeds: a table, compare.json and compare.png. Imports no torch.

    python compare.py runs/study/* out=runs/study    # the first run's group is the baseline

    step=300              at this step, and not the last that the runs share
    source=aime           on one of data.eval's sources
    replies=sampled       by avg@k, for runs with eval.samples
    ignore=[steps,a.b]    settings that are not to set groups apart

Runs whose settings differ only in the seed are a group. docs/curves.md explains the interval.
"""

import glob
import json
import math
import os
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib import rc_context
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

Scores = dict[Any, float]  # of one run, by problem


@dataclass
class Options:
    out: str | None = None
    step: int | None = None
    source: str | None = None
    replies: Literal["greedy", "sampled"] = "greedy"
    ignore: list[str] = field(default_factory=list)


@dataclass
class Run:
    folder: Path
    config: Config
    settings: dict[str, Any]  # those that may set it apart
    curve: dict[int, dict[str, float]]  # at each evaluation: the accuracy, and each of AXES
    provenance: list[Record]
    step: int = 0  # at which it is compared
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


def difference(first: dict[int, Scores], second: dict[int, Scores], groups: int) -> Record | None:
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
        found |= {"low": max(mean - margin, -1.0), "high": min(mean + margin, 1.0)}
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


def read_run(folder: Path, options: Options) -> Run:
    config = records.config_as_trained(folder)
    name = "accuracy" if options.replies == "greedy" else f"avg@{config.eval.samples}"
    key = "/".join(filter(None, ["eval", options.source, name]))
    curve, tokens, seconds, known = {}, 0.0, 0.0, set[str]()
    for line in records.read_lines(folder / "metrics.jsonl"):
        numbers = {key: value for key, value in line.items() if isinstance(value, int | float)}
        known.update(numbers)
        seconds += numbers.get("time/step", 0)
        tokens += numbers.get("time/step", 0) * numbers.get("time/tokens_per_second", 0)
        if key in numbers and "step" in numbers:
            point = {"step": line["step"], "tokens": round(tokens), "seconds": seconds}
            curve[line["step"]] = point | {"accuracy": numbers[key]}
    require(options.replies == "greedy" or config.eval.samples, f"{folder} has no eval.samples")
    has = ", ".join(sorted(k for k in known if k.startswith("eval/") and k.endswith(name)))
    require(curve, f"{folder} has no {key} to compare. Of that kind, it has {has or 'none'}")
    left_out = {"seed", "out", *options.ignore}
    if options.replies == "greedy":
        left_out.update(OF_SAMPLED_REPLIES)
    config.eval.temperature = config.eval.temperature or config.rollout.temperature
    if cli.has_digest(config.reward.function):  # its second half differs with a grader's caches
        config.reward.function = re.sub(r":(\w{8})\w+:", r":\1:", str(config.reward.function))
    starts = records.read_lines(folder / records.PROVENANCE)
    own = {key: value for key, _, value in settings(config) if key not in left_out}
    own["code"] = "+".join(distinct(str(line.get("source")) for line in starts))
    hashes = (str(line.get("own_code") or line.get("graders")) for line in starts)
    own["own_code"] = "+".join(distinct(hashes)) if config.own_code else None
    return Run(folder, config, own, curve, starts)


def choose_steps(runs: list[Run], wanted: int | None, warnings: list[str]) -> None:
    """Set `run.step`: `wanted`, or else the last evaluation that runs of equal `steps` share."""
    for run in runs:
        peers = [peer for peer in runs if peer.settings.get("steps") == run.settings.get("steps")]
        shared = set(run.curve).intersection(*(peer.curve for peer in peers))
        require(wanted in (None, *run.curve), f"step: {run.folder} was not evaluated at {wanted}")
        require(shared, f"{run.folder} and the other runs were never evaluated at the same step")
        run.step = max(shared) if wanted is None else wanted
        if wanted is None and max(run.curve) < run.config.steps:
            warnings.append(f"{run.folder} is unfinished, so runs are compared at step {run.step}")


def read_scores(run: Run, options: Options) -> Scores:
    """Empty if the replies are gone, or do not add up to the run's own figure."""
    name = "step" if options.replies == "greedy" else "sampled"
    lines = records.read_lines(run.folder / "eval" / f"{name}-{run.step}.jsonl")
    lines = [line for line in lines if isinstance(line.get("correct"), int) and "row" in line]
    lines = [line for line in lines if options.source in (None, line.get("source"))]
    logged = run.curve[run.step]["accuracy"]
    is_whole = lines and abs(statistics.fmean(line["correct"] for line in lines) - logged) < 1e-6
    return by_problem(lines) if is_whole else {}


def by_problem(lines: list[Record]) -> Scores:
    """A problem counts once, however often a file poses it or a run samples it."""
    verdicts = defaultdict(list)
    for line in lines:
        verdicts[identity(line["row"])].append(line["correct"])
    return {problem: statistics.fmean(own) for problem, own in verdicts.items()}


def identity(row: Any) -> Any:
    with suppress(UserError, KeyError, TypeError, AttributeError):  # a task of another fork
        return tasks.identity(row)
    return json.dumps(row, sort_keys=True)


# --- Groups ---------------------------------------------------------------------------------------
def distinct(values: Iterable[Any]) -> list[Any]:
    return list({json.dumps(value, sort_keys=True): value for value in values}.values())


def unify_seeded_paths(runs: list[Run]) -> None:
    """Paths that differ only by the run's seed (sft-0/final, sft-1/final) count as one setting."""
    for key in sorted(cli.PATH_KEYS):
        with_path = [run for run in runs if isinstance(run.settings.get(key), str)]
        seeds: dict[str, set[int]] = defaultdict(set)
        for run in with_path:
            seeds[run.settings[key]].add(run.config.seed)
        paths = defaultdict(list)  # by pattern
        for path, (seed, *others) in seeds.items():
            if others:  # several seeds share this path
                continue
            for found in re.finditer(rf"(?<![\d.]){seed}(?![^\W_]|\.\d)", path):
                paths[f"{path[: found.start()]}SEED{path[found.end() :]}"].append(path)
        patterns = {path: pattern for pattern, own in paths.items() if own[1:] for path in own}
        for run in with_path:
            run.settings[key] = patterns.get(run.settings[key], run.settings[key])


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
        members: dict[int, Run] = {}
        for run in (run for run in runs if all(run.settings[key] == own[key] for key in keys)):
            first = members.setdefault(run.config.seed, run)
            if first is not run:
                warnings.append(
                    f"{run.folder} is left out: it repeats {first.folder}, seed and all"
                )
        name = name_of(own, apart, next(iter(members.values())).config)
        groups.append(Group(name, own, dict(sorted(members.items()))))
    return groups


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
            paths = [p for other in everyone if other[key] for p in np.atleast_1d(other[key])]
            with suppress(ValueError):  # a hub name beside a folder
                shared = os.path.commonpath(map(os.path.dirname, paths)) + os.sep
                short = [path.removeprefix(shared) for path in np.atleast_1d(value)]
                value = short[0] if isinstance(value, str) else short
        is_word = isinstance(value, str) and re.fullmatch(r"\S+", value)
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        words.append(f"{key}={value if is_word else text}")
    return " ".join(words) or ("algo's defaults" if own else "all runs")


def mismatches(runs: list[Run]) -> list[str]:
    """What, beside their settings, may set the runs apart."""
    lines = [(run, line) for run in runs for line in run.provenance]

    def described(value: Callable[[Record], Any]) -> str:
        """Each value with a run that has it, if there are several."""
        examples = {str(value(line)): run.folder for run, line in reversed(lines)}
        listed = [f"{text} in {folder}" for text, folder in examples.items()]
        return "; ".join(sorted(listed)) if len(listed) > 1 else ""

    def code(line: Record) -> str:
        commit = str(line.get("commit") or "unknown")[:7]
        if line.get("edited"):
            commit += ", edited"
        return f"{line.get('source')!s:.6} (commit {commit})"

    found = []
    if described(lambda line: line.get("source")):
        found.append(f"the runs differ in code: {described(code)}")
    for run in runs:
        for step, whose in records.code_changes(run.provenance):
            found.append(f"{whose} changed after step {step} of {run.folder}")
    for key in ("graders", "own_code"):
        known = [(run.config.own_code, line[key]) for run, line in lines if key in line]
        if len(distinct(mark for _, mark in known)) > len(distinct(names for names, _ in known)):
            found.append("the runs differ in the code of their reward functions or tools")
            break
    for name in ["python", *records.LIBRARIES]:
        if text := described(partial(version_of, name)):
            found.append(f"the runs differ in {name}: {text}")
    if text := described(lambda line: f"{line.get('ranks')} x {line.get('device')}"):
        found.append(f"the runs differ in hardware, and so in their times: {text}")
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


def version_of(library: str, line: Record) -> str:
    return line.get("versions", {}).get(library, "none")


# --- The report -----------------------------------------------------------------------------------
def compare(paths: list[str], options: Options) -> Record:
    """What compare.json holds."""
    for key in options.ignore:
        require(key in cli.SPECS, f"ignore: unknown setting {key!r}. {cli.suggestion(key)}")
    warnings: list[str] = []
    runs = [read_run(folder, options) for folder in run_folders(paths, warnings)]
    groups = group_runs(runs, warnings)
    runs = [run for group in groups for run in group.runs.values()]
    choose_steps(runs, options.step, warnings)
    for run in runs:
        run.scores = read_scores(run, options)
    if lacking := [run.folder for run in runs if not run.scores]:
        warnings.append(
            f"replies in {lacking[0] / 'eval'} are missing or damaged, so the held-out rows may "
            "differ, and intervals leave out the choice of problems"
        )
        for run in runs:
            run.scores = {"all": run.curve[run.step]["accuracy"]}
    if odd := [run for run in runs if run.scores.keys() != runs[0].scores.keys()]:
        shared = len(odd[0].scores.keys() & runs[0].scores.keys())
        warnings.append(
            f"the held-out rows differ: {odd[0].folder} has {len(odd[0].scores)} and "
            f"{runs[0].folder} {len(runs[0].scores)}, with {shared} in common. A difference is "
            "taken on those in common, and the accuracies cannot be compared"
        )
    if alone := sum(len(group.runs) == 1 for group in groups):
        warnings.append(
            f"{alone} group(s) have one seed. Their spread is unknown, so no difference from them "
            "can be told from that seed's luck, however large it is. Run three seeds or more"
        )
    entries = [summarize(group, groups, warnings) for group in groups]
    measure = "greedy accuracy" if options.replies == "greedy" else "sampled accuracy"
    measure += f" on {options.source}" if options.source else ""
    return {"measure": measure, "groups": entries, "warnings": warnings + mismatches(runs)}


def summarize(group: Group, groups: list[Group], warnings: list[str]) -> Record:
    runs, baseline = list(group.runs.values()), groups[0]
    accuracies = [run.curve[run.step]["accuracy"] for run in runs]
    entry: Record = {"name": group.name, "settings": group.settings, "step": runs[0].step}
    entry |= {"runs": [str(run.folder) for run in runs], "seeds": list(group.runs)}
    entry |= {"accuracies": accuracies, "accuracy": statistics.fmean(accuracies)}
    entry |= {"std": statistics.stdev(accuracies) if runs[1:] else None, "difference": None}
    changes = {str(run.folder): records.code_changes(run.provenance) for run in runs}
    entry["code_changes"] = {folder: own for folder, own in changes.items() if own}
    if group is not baseline:
        first, second = ({s: run.scores for s, run in g.runs.items()} for g in (baseline, group))
        entry["difference"] = found = difference(first, second, len(groups))
        if found and found["low"] is not None and first.keys() != second.keys():
            paired = found["paired_seeds"]
            how = f"rests on the seeds {paired} alone" if paired else "is not paired by seed"
            warnings.append(f"{group.name} has other seeds than the first, so its difference {how}")
    steps = sorted(set(runs[0].curve).intersection(*(run.curve for run in runs)))
    points = {key: [[run.curve[step][key] for run in runs] for step in steps] for key in AXES}
    scores = [[run.curve[step]["accuracy"] for run in runs] for step in steps]
    curve = {key: list(map(statistics.fmean, own)) for key, own in points.items()}
    curve |= {"accuracy": list(map(statistics.fmean, scores))}
    curve |= {"low": list(map(min, scores)), "high": list(map(max, scores))}
    return entry | {"curve": curve}


def table(result: Record) -> str:
    """In Markdown, to paste as it is."""
    rows = [["Group", "Seeds", "Step", "Accuracy", "Std", "Difference", "95% interval", "Verdict"]]
    for number, group in enumerate(result["groups"]):
        found, cells = group["difference"], ["", "", "no shared problems" if number else "baseline"]
        if found and found["low"] is None:
            cells = [f"{100 * found['mean']:+.1f}", "", "one seed: cannot tell"]
        elif found:
            low, high = 100 * found["low"], 100 * found["high"]
            verdict = "higher" if low > 0 else "lower" if high < 0 else "cannot tell"
            cells = [f"{100 * found['mean']:+.1f}", f"{low:+.1f} to {high:+.1f}", verdict]
        std = "" if group["std"] is None else f"{100 * group['std']:.1f}"
        own = [str(len(group["seeds"])), str(group["step"]), f"{group['accuracy']:.1%}", std]
        steps = sorted({step for own in group["code_changes"].values() for step, _ in own})
        mended = f" (code changed after step {', '.join(map(str, steps))})" if steps else ""
        rows.append([group["name"].replace("|", "\\|") + mended, *own, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


@rc_context({"text.parse_math": False})  # a name may have dollar signs
def plot(result: Record, path: Path) -> None:
    groups = result["groups"]
    figure = Figure(figsize=(10, 3.6 + 0.22 * len(groups)), layout="constrained")
    panels = figure.subplots(1, len(AXES), sharey=True)
    for axes, (key, label) in zip(panels, AXES.items(), strict=True):
        for number, group in enumerate(groups):
            curve, color = group["curve"], f"C{number % 10}"
            style = ["-", "--", ":"][number // 10 % 3]
            axes.plot(curve[key], curve["accuracy"], style, marker=".", color=color)
            axes.fill_between(curve[key], curve["low"], curve["high"], color=color, alpha=0.2, lw=0)
        axes.set_xlabel(label)
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if key == "tokens" else "{x:g}")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(f"Held-out {result['measure']}")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    names = [f"{group['name']:.110} (n = {len(group['seeds'])})" for group in groups]
    title = "Lines are means, and bands run from the lowest seed to the highest"
    figure.legend(panels[0].lines, names, title=title, loc="outside lower center", frameon=False)
    figure.savefig(path, format="png", dpi=100)


def main(args: list[str]) -> None:
    options = Options()
    paths = cli.read_options(args, __doc__, options)
    require(paths, "name the runs to compare, as in: python compare.py runs/a runs/b out=study")
    result = compare(paths, options)
    say(f"Held-out {result['measure']}. Std is over seeds, and differences are in points.\n")
    say(table(result) + "\n")
    if len(result["groups"]) > 2:
        say("The intervals are widened so that all of them hold together 19 times in 20.")
    for warning in result["warnings"]:
        say(f"warning: {warning}")
    out = Path(options.out or time.strftime("runs/compare-%Y%m%d-%H%M%S")).expanduser()
    with records.writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        records.write_json(out / "compare.json", result, indent=2)
        with records.replacing(out / "compare.png") as path:
            plot(result, path)
    say(f"Written: {out / 'compare.json'} and {out / 'compare.png'}")


if __name__ == "__main__":
    with cli.plain_errors():
        main(sys.argv[1:])

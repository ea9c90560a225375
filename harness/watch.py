"""Signs of trouble in a run's metrics, as warnings. Imports no torch: the report shows one too."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from config import MODEL_TERM, TASK_TERM, Config, term_names
from harness.records import Record, read_line

STEPS_WITHOUT_SIGNAL = 5
WINDOW = 20  # a collapse is found by comparing means over this many steps
MAX_HEALTHY_GAP = 0.05  # bf16 rounding gives about 0.01; dropout or stale weights, 0.3 and more
# Luck gives a fall in accuracy this much evidence (a log likelihood ratio) once in 2 million
# looks. Where rewards have also stopped teaching, less is enough.
EVIDENCE, EVIDENCE_IF_STUCK = 12, 3


class Watch:
    """Follows a run from its `history`, which a resumed run has."""

    def __init__(self, run: Path, config: Config, history: list[Record]) -> None:
        self.run, self.config, self.history = run, config, history
        self.steps_without_signal = 0
        self.told: set[str] = set()  # the kinds of warning that are given once

    def warnings(self, metrics: Record) -> list[str]:
        """The new ones, given a step's line of metrics.jsonl, and again with its evaluation."""
        config, step, found = self.config, metrics["step"], []
        if any(key.startswith("eval/") for key in metrics):
            self.history = [*(line for line in self.history if line["step"] != step), metrics]
            return self.new_hack()
        self.history.append(metrics)
        signal = has_signal(metrics, config)
        self.steps_without_signal = 0 if signal else self.steps_without_signal + 1
        is_stuck = self.steps_without_signal == STEPS_WITHOUT_SIGNAL

        every = 10 * (1 + step // 1000)  # each look reads the whole history
        if is_stuck or step % every == 0 or step == config.steps:
            found += self.new_hack()
        if is_stuck:
            if "hack" in self.told:
                cause = "the reward was raised at the cost of accuracy, as told above"
            elif cause := collapse(self.history, config, is_stuck):
                self.told.add("collapse")
            cause = cause or no_signal_cause(metrics)
            found.append(f"rewards have taught nothing for {STEPS_WITHOUT_SIGNAL} steps: {cause}")
        if step % WINDOW == 0 and "hack" not in self.told:
            found += self.once("collapse", collapse(self.history, config, is_stuck=False))
        return found + self.once("gap", large_gap(metrics, config))

    def new_hack(self) -> list[str]:
        if "hack" in self.told:
            return []
        warning = hack(self.run, self.config, self.history)
        return self.once("hack", warning and f"{warning}. See the replies with flatzero report")

    def once(self, kind: str, warning: str) -> list[str]:
        if kind in self.told or not warning:
            return []
        self.told.add(kind)
        return [warning]


def large_gap(metrics: Record, config: Config) -> str:
    gap = metrics.get("logprob_gap", 0)
    if not gap > MAX_HEALTHY_GAP:
        return ""
    remedy = "model.dtype=fp32" if config.rollout.lag else "algo.importance_cap=2"
    return (
        f"the sampler's and the trainer's log-probs are {gap:.2f} apart on average, which biases "
        f"the gradient. Try {remedy}"
    )


def column(history: list[Record], key: str) -> np.ndarray:
    """A value for each line, with NaN where it has none."""
    return np.array([record.get(key) for record in history], dtype=float)


def mean_of(history: list[Record], key: str) -> float:
    values = [record[key] for record in history if record.get(key) is not None]
    return sum(values) / len(values) if values else np.nan


def span(first: int, last: int) -> str:
    return f"at step {first}" if first == last else f"in steps {first}-{last}"


# --- Rewards that teach nothing -------------------------------------------------------------------
def has_signal(metrics: Record, config: Config) -> bool:
    """Whether the step's rewards could tell one reply from another."""
    if not config.algo.uses_rewards or config.teacher.path:  # these learn without rewards
        return True
    if metrics.get("sampling/kept_groups") == 0:
        return False
    if config.algo.mask_cut_off and metrics.get("reply/cut_off") == 1:
        return False
    if config.algo.compares_replies:
        return metrics.get("reward/tied_groups") != 1
    return (metrics.get("reward/std") or 0) > 1e-6


def no_signal_cause(metrics: Record) -> str:
    accuracy = metrics.get("reward/accuracy")  # a judge gives none
    if metrics.get("reward/unscored") == 1 or "reward/mean" not in metrics:
        return "no reward applies to any reply: each reward function returns None or NaN"
    if not accuracy and metrics["reward/errors"]:
        return "the grader fails on some replies: see reward/errors, and check the rows' answers"
    if not accuracy and metrics["reply/cut_off"] > 0.5:
        return "replies are cut off before they answer. Raise rollout.max_tokens"
    if not accuracy and metrics.get("reply/out_of_turns", 0) > 0.5:
        return "replies run out of turns. Raise rollout.max_turns"
    if metrics.get("reward/format") == 0:
        return "no reply marks its answer. Show how in data.prompt, or take a stronger model"
    if accuracy is None:
        return "a prompt's replies all get the same score. See in the report whether they differ"
    if accuracy == 1:
        return "every reply is right. Make the problems harder"
    if accuracy == 0:
        return "every reply is wrong. Make the problems easier, or raise rollout.samples"
    return "a prompt's replies are all alike. Raise algo.entropy_coef or lower optim.lr"


# --- A collapse -----------------------------------------------------------------------------------
def collapse(history: list[Record], config: Config, is_stuck: bool) -> str:
    """The warning, if there are signs. It gives no cause: many have these signs."""
    # A grader that fails, or applies to nothing, lowers accuracy too.
    if history[-1].get("reward/errors") or history[-1].get("reward/unscored") == 1:
        return ""
    graded = [record for record in history if record.get("reward/mean") is not None]
    signs = "; ".join(signs_of_collapse(graded, config, is_stuck))
    return signs and f"the policy may have collapsed: {signs}. See docs/curves.md"


def fall(key: str, form: str, earlier: list[Record], recent: list[Record]) -> str:
    """For example, "entropy fell from 0.50 at step 1 to 0.20 in steps 21-40"."""
    before, now = (
        f"{mean_of(steps, key):{form}} {span(steps[0]['step'], steps[-1]['step'])}"
        for steps in (earlier, recent)
    )
    return f"{key} fell from {before} to {now}"


def signs_of_collapse(history: list[Record], config: Config, is_stuck: bool) -> list[str]:
    """What has halved in the latest steps, in words.

    `is_stuck` says that their rewards taught nothing, and then less evidence is enough.
    """
    count = STEPS_WITHOUT_SIGNAL if is_stuck else WINDOW
    if len(history) <= count:
        return []
    earlier, recent = history[:-count], history[-count:]
    first = history[:1]
    # The first step is also a window of its own, since a single update can do all the harm.
    windows = [first, *(earlier[n : n + WINDOW] for n in range(0, len(earlier), WINDOW))]

    # A window with few successes may be luck. It counts if they add up to 100 groups' worth of
    # replies, or in a stuck run to 10 replies. Both are given as shares of one step's replies.
    rollout = config.rollout
    ten_replies = 10 / (rollout.prompts * rollout.samples)
    enough = ten_replies if is_stuck else 100 / rollout.prompts
    keys = ["reward/accuracy", "reward/format"]
    if config.data.curriculum and not is_stuck:  # it lowers accuracy on purpose
        keys.remove("reward/accuracy")
    signs = []
    for key in keys:
        counted = [steps for steps in windows if np.nansum(column(steps, key)) >= enough]
        if counted:
            best = max(counted, key=lambda steps: mean_of(steps, key))
            if mean_of(recent, key) < mean_of(best, key) / 2:
                signs.append(fall(key, ".0%", best, recent))

    # Entropy also falls in a healthy run, so it counts only beside another sign, or in a stall.
    tied = mean_of(recent, "reward/tied_groups")
    if is_stuck:  # some problems are always solved, and the others never
        has_stalled = 0 < mean_of(recent, "reward/accuracy") < 1
    else:
        began_with_successes = mean_of(first, "reward/accuracy") >= ten_replies
        is_no_better = mean_of(recent, "reward/mean") <= mean_of(first, "reward/mean")
        untied_groups_halved = 1 - tied <= (1 - mean_of(first, "reward/tied_groups")) / 2
        has_stalled = began_with_successes and is_no_better and untied_groups_halved
    if mean_of(recent, "entropy") < mean_of(first, "entropy") / 2 and (signs or has_stalled):
        signs.append(fall("entropy", ".2f", first, recent))
        if rollout.samples > 1:
            signs.append(f"in {tied:.0%} of those steps' groups the rewards are all alike")
    return signs


# --- A hack: the reward rises while accuracy falls ------------------------------------------------
@dataclass
class Course:
    """The figures of one source, or of all: each has a value or NaN for each line of metrics."""

    where: str  # as in "on poems, "
    problems: np.ndarray  # how many got a verdict
    figures: dict[str, np.ndarray]  # accuracy, reward, term/TERM and term/TERM/KEY
    is_held_out: bool = False

    def mean(self, name: str, lines: np.ndarray) -> float:
        values = np.nan_to_num(self.figures[name][lines])  # a term that is absent pays nothing
        return float(np.average(values, weights=self.problems[lines]))

    def rose(self, name: str, before: np.ndarray, after: np.ndarray) -> float:
        """By how many standard errors, as the scatter within the two windows gives those."""
        squares, means = 0.0, [self.mean(name, lines) for lines in (before, after)]
        for lines, mean in zip((before, after), means, strict=True):
            squares += self.problems[lines] @ (np.nan_to_num(self.figures[name][lines]) - mean) ** 2
        variance = squares / max(len(before) + len(after) - 2, 1)
        variance *= 1 / self.problems[before].sum() + 1 / self.problems[after].sum()
        return (means[1] - means[0]) / (np.sqrt(variance) + 1e-6)


def hack(run: Path, config: Config, history: list[Record]) -> str:
    """The warning, if there is a source, or their mixture, whose reward rose as accuracy fell."""
    if not config.algo.uses_rewards:
        return ""
    keys = set().union(*history)
    with np.errstate(all="ignore"):
        courses = training_courses(config, history, keys)
        if config.data.curriculum:
            courses += held_out_courses(run, history, keys)
        for course in courses:
            if windows := clearest_fall(course, config, history):
                before, after = (
                    f"{course.mean('reward', lines):z.3f} and {course.mean('accuracy', lines):.0%} "
                    + span(history[lines[0]]["step"], history[lines[-1]]["step"])
                    for lines in windows
                )
                return (
                    f"{course.where}the reward rose while accuracy fell: from {before} to {after}. "
                    f"What pays is {payer(course, config, *windows)}"
                )
    return ""


def figures_under(prefix: str, history: list[Record], keys: set[str]) -> dict[str, np.ndarray]:
    terms = sorted(key.removeprefix(prefix) for key in keys if key.startswith(f"{prefix}term/"))
    found = {name: column(history, prefix + name) for name in ["accuracy", *terms]}
    reward = "reward/mean" if prefix == "reward/" else f"{prefix}reward"
    return found | {"reward": column(history, reward)}


def training_courses(config: Config, history: list[Record], keys: set[str]) -> list[Course]:
    """Each source, and then all of them, with what a step's mix of sources explains taken out."""
    prompts = config.rollout.prompts
    shares = (re.fullmatch(r"source/((?:(?!/term/).)+)/share", key, re.S) for key in sorted(keys))
    courses = []
    for name in (share[1] for share in shares if share):
        problems = prompts * np.nan_to_num(column(history, f"source/{name}/share"))
        figures = figures_under(f"source/{name}/", history, keys)
        courses.append(Course(f"on {name}, ", problems, figures))
    if not courses:
        return [Course("", np.full(len(history), prompts), figures_under("reward/", history, keys))]

    pooled = {}
    for name in {name for course in courses for name in course.figures}:
        having = [course for course in courses if name in course.figures]
        values = np.array([course.figures[name] for course in having])  # (sources, lines)
        counts = np.array([course.problems for course in having]) * np.isfinite(values)
        usual = np.nansum(counts * values, 1, keepdims=True) / counts.sum(1, keepdims=True)
        total = sum(course.problems for course in courses)
        if name == "accuracy":  # which leaves out the judged sources
            total = graded = counts.sum(0)
        level = np.nansum(counts * values) / np.sum(total)
        pooled[name] = level + np.nansum(counts * (values - usual), 0) / total
    return [*courses, Course("", graded, pooled)]


def held_out_courses(run: Path, history: list[Record], keys: set[str]) -> list[Course]:
    """These problems stay the same, whichever rows a curriculum draws."""
    counts: Counter[str] = Counter()
    for path in sorted(run.glob("eval/step-*.jsonl"))[:1]:
        with path.open("rb") as file:
            graded = (r for r in map(read_line, file) if r and r.get("correct") is not None)
            counts.update(str(reply.get("source")) for reply in graded)
    scopes = [(f"held-out {name}", f"eval/{name}/", count) for name, count in counts.items()]
    if len(scopes) == 1:
        scopes.clear()
    scopes.append(("held-out problems", "eval/", counts.total()))
    return [
        Course(f"on {where}, ", np.full(len(history), n), figures_under(key, history, keys), True)
        for where, key, n in scopes
    ]


def clearest_fall(course: Course, config: Config, history: list[Record]) -> list[np.ndarray]:
    """The two windows of lines between which accuracy fell most clearly as the reward rose."""
    is_known = np.isfinite(course.figures["accuracy"] + course.figures["reward"])
    lines = np.flatnonzero(is_known & (course.problems > 0))
    if len(lines) < 2:
        return []
    if course.is_held_out:  # a problem counts once, so a window is one evaluation
        windows = [part[-1:] for part in np.array_split(lines[1:], min(16, len(lines) - 1))]
        windows.append(lines[:1])
    else:  # a fall may be sudden or slow, and early or late
        sizes = [2**power for power in range(len(lines).bit_length())]
        windows = np.array_split(lines, np.clip(len(lines) // STEPS_WITHOUT_SIGNAL, 1, 16))
        windows += [lines[:size] for size in sizes]
        windows += [lines[-STEPS_WITHOUT_SIGNAL * size :] for size in sizes]

    # Rows are the earlier window and columns the later. A group counts as one coin flip, since its
    # replies share a problem.
    n = np.array([course.problems[window].sum() for window in windows])
    p = np.clip([course.mean("accuracy", window) for window in windows], 1e-9, 1 - 1e-9)
    both = np.add.outer(n * p, n * p) / np.add.outer(n, n)
    misfit = n * (p * np.log(p / both) + (1 - p) * np.log((1 - p) / (1 - both)))
    evidence = misfit + misfit.T

    needed = np.full(len(windows), float(EVIDENCE))
    if not course.is_held_out:
        if config.data.curriculum:  # which may just have moved on to harder rows
            needed[:] = np.inf
        is_stuck = [not any(has_signal(history[line], config) for line in w) for w in windows]
        needed[is_stuck] = EVIDENCE_IF_STUCK
    reward = np.array([course.mean("reward", window) for window in windows])
    is_sign = np.less.outer([window[-1] for window in windows], [window[0] for window in windows])
    is_sign &= (evidence > needed) & np.greater.outer(0.9 * p, p) & np.less.outer(reward, reward)
    for before, after in sorted(np.argwhere(is_sign), key=lambda pair: -evidence[tuple(pair)]):
        if course.rose("reward", windows[before], windows[after]) > 3:
            return [windows[before], windows[after]]
    return []


def payer(course: Course, config: Config, before: np.ndarray, after: np.ndarray) -> str:
    """The term that added most to the reward, and what within it did."""
    weights = dict(zip(term_names(config.terms), config.terms.values(), strict=True))
    gains = {
        name: weight * (course.mean(key, after) - course.mean(key, before))
        for name, weight in weights.items()
        if (key := f"term/{name}") in course.figures
    }
    ranks = gains or weights  # a lone term is not logged
    name = max(ranks, key=ranks.__getitem__)
    meanings = {TASK_TERM: "reward.format, through the term task", MODEL_TERM: "reward.model"}
    text = meanings.get(name, f"the term {name}")
    if gains:
        text += f", which added {gains[name]:.3f} to the reward at weight {weights[name]:g}"
    own = [key for key in course.figures if key.startswith(f"term/{name}/")]
    rises = {key.removeprefix("term/"): course.rose(key, before, after) for key in own}
    risen = sorted((key for key in rises if rises[key] > 3), key=lambda key: -rises[key])
    return text + (f"; of its own figures, {', '.join(risen[:3])} rose" if risen else "")

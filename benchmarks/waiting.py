"""How long does a step wait for its longest reply, or for its slowest tool?

    python benchmarks/waiting.py lengths [key=value ...]
    python benchmarks/waiting.py tools|turns [--against 20ed00d] [key=value ...]

Each is a real run of a tiny model on a CPU, in a process of its own, whose first steps are left
out. Only what the replies say is scripted. Keep the machine otherwise idle.

`lengths`: replies end at log-normal lengths. Plain lag is compared with rollout.partial. Every call
of the model counts as a pass, so those that read prompts and earlier pieces do too.
`tools`: each reply makes calls that take from 0.1 to 1 second.
`turns`: 256 replies take 10 or 100 turns of one token, with an environment that takes no time.
"""

import argparse
import functools
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
JOB = ["model.device=cpu", "tiny.warmup_steps=1", "optim.lr=0", "eval.every=0", "save.every=0"]
LENGTHS = ["tiny", "rollout.prompts=32", "rollout.max_tokens=1024", "rollout.max_batch=null"]
MEDIAN, SIGMA = 300, 0.7  # of the lengths: cut off at 1,024, their mean is about 370
CALLS = ["calculator", "rollout.prompts=4", "rollout.max_tokens=4096", "rollout.workers=32"]
GAME = ["guess", "rollout.max_tokens=256"]
OWN_CODE = """
import random, time
def calculator(expression: str):
    "Take a while."
    time.sleep(0.1 * 10 ** random.random())
    return 7
class Endless:
    def __init__(self, row): ...
    def step(self, text):
        return "wrong", 0.0, False
"""
CALL = "<tool_call>calculator:12*34</tool_call>"
LEFT_OUT, COUNTED = 2, 5  # steps


@functools.cache
def length_of(seed: int) -> int:
    return math.ceil(random.Random(seed).lognormvariate(math.log(MEDIAN), SIGMA))


def scripted_run(use: str, job: list[str]) -> dict[str, float]:
    """Means over the steps, with the code that is in the working folder."""
    sys.path.insert(0, str(Path.cwd()))
    import train
    from model import Policy
    from rollout import Sampler

    extend, sample, states = Sampler.extend, Sampler.sample, Policy.states
    run_steps, work = train.run_steps, list[Counter[str]]()  # of each call of the sampler
    turn = CALL if use == "tools" else "7"
    call = functools.cache(lambda tokenizer: tokenizer.encode(turn, add_special_tokens=False))

    def extend_by_script(sampler: Any, request: Any, token: int, logprob: float) -> bool:
        reply, (end,) = (
            getattr(request, "reply", request),
            sampler.stop_ids,
        )  # 20ed00d gives a reply
        if use != "lengths":
            token = [*call(sampler.tokenizer), end][len(reply.ids) - reply.last_turn]
        elif len(reply.ids) + 1 == length_of(request.seed):
            token = end
        elif token == end:
            token += 1
        return extend(sampler, request, token, logprob)

    def counted_states(policy: Any, ids: Any, **inputs: Any) -> Any:
        work[-1].update(passes=1, computed=ids.numel())
        return states(policy, ids, **inputs)

    def counted_sample(*args: Any, **named: Any) -> Any:
        work.append(Counter())
        with mock.patch.object(Policy, "states", counted_states):
            return sample(*args, **named)

    def scripted_steps(*args: Any) -> None:
        with mock.patch.multiple(Sampler, extend=extend_by_script, sample=counted_sample):
            run_steps(*args)

    with mock.patch.object(train, "run_steps", scripted_steps):
        lines = train.train(job, None if use == "turns" else lambda reply, row: 1.0).metrics[
            LEFT_OUT:
        ]
    for line, own in zip(lines, [own for own in work if own][-COUNTED:], strict=False):
        line |= own
    for line in lines:
        line["tokens"] = line["time/tokens_per_second"] * line["time/step"]
    return {key: statistics.mean(line[key] for line in lines) for key in lines[0]}


def measure(use: str, code: Path, job: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        job = [*job, *JOB, f"steps={LEFT_OUT + COUNTED}", f"out={folder}/run"]
        result = Path(folder, "result.json")
        command = [sys.executable, __file__, use, *job, "--result", str(result)]
        subprocess.run(command, cwd=code, stdout=sys.stderr, check=True)
        return json.loads(result.read_text("utf-8"))


def compare_lengths(settings: list[str]) -> None:
    print(
        "| A step | Reply tokens | Passes | Tokens a pass | Tokens computed | Seconds to sample |"
    )
    print("|---" * 6 + "|")
    for lag, partial in (1, False), (1, True), (3, True):
        job = [*LENGTHS, "rollout.stop=[]", f"rollout.lag={lag}", f"rollout.partial={partial}"]
        own = measure("lengths", ROOT, [*job, *settings])
        cells = own["tokens"], own["passes"], own["tokens"] / own["passes"], own["computed"]
        shown = " | ".join(f"{cell:,.0f}" for cell in cells)
        print(f"| Lag {lag}{', partial' * partial} | {shown} | {own['time/sample']:.1f} |")


def compare_commits(use: str, against: str, settings: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        older, own_code = Path(folder, "older"), Path(folder, "own.py")
        subprocess.run(["git", "clone", "--quiet", ROOT, older], check=True)
        subprocess.run(["git", "checkout", "--quiet", against], cwd=older, check=True)
        own_code.write_text(OWN_CODE, "utf-8")
        jobs = {
            "tools": [*CALLS, f"rollout.tools=[{own_code}:calculator]"],
            "turns": [*GAME, f"rollout.env={own_code}:Endless"],
        }
        print(f"| Seconds to sample, and of a step | {against} | This checkout |\n|---|---|---|")
        for turns in [9] if use == "tools" else [10, 100]:
            job = [*jobs[use], f"rollout.max_turns={turns}", *settings]
            both = [measure(use, code, job) for code in (older, ROOT)]
            assert [own["reply/turns"] for own in both] == [turns] * 2
            cells = (f"{own['time/sample']:.2f}, {own['time/step']:.2f}" for own in both)
            print(f"| {turns} turns | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("use", choices=["lengths", "tools", "turns"])
    parser.add_argument("settings", nargs="*", help="key=value, as for train.py")
    parser.add_argument("--against", default="20ed00d", help="a commit")
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)  # for one run's process
    args = parser.parse_args()
    if args.result:
        args.result.write_text(json.dumps(scripted_run(args.use, args.settings)), "utf-8")
    elif args.use == "lengths":
        compare_lengths(args.settings)
    else:
        compare_commits(args.use, args.against, args.settings)


if __name__ == "__main__":
    main()

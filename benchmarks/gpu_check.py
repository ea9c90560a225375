"""The first thing to run on a GPU: its tests, the default job and the benchmark, in one report.

    make gpu-check [ARGS="--out report.md"]

It downloads and installs nothing, and ends within 8 minutes. A part that fails or runs out of time
is reported, and the others go on. Without a GPU, the tests and a tiny job run on a simulated one
(tests/simulated_gpu) and a tiny benchmark on the CPU. That takes longer, and gives no GPU's times.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import simulated_gpu
import torch

import distributed

LIBRARIES = ["torch", "transformers", "flash-attn", "vllm", "trl"]
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1"}
ENVIRONMENT |= {"PYTHONIOENCODING": "utf-8"}
# A fallback is no failure, but must show.
CHOICES = re.compile(r"(attention|training|sampler) |warning: ")
SIMULATOR = "tests/simulated_gpu"
TINY_JOB = ["steps=3", "rollout.prompts=8", "eval.size=20", "tiny.warmup_steps=50"]
TINY_JOB += ["model.dtype=bf16"]
TINY_BENCHMARK = ["--model=random-tiny", "--prompts=2", "--samples=4", "--tokens=20"]


class Part(NamedTuple):
    title: str
    arguments: list[str]  # of Python
    seconds: float  # at most


class Outcome(NamedTuple):
    verdict: str
    text: str


def stages(on_gpu: bool, folder: Path) -> list[list[Part]]:
    """The parts of one stage run side by side. The benchmark has the card to itself."""
    files = [
        path for path in sorted(ROOT.glob("tests/test_*.py")) if b"mark.gpu" in path.read_bytes()
    ]
    tests = ["-m", "pytest", "-m", "gpu", "-q", "-rfEs", "--tb=short", "--durations=5"]
    tests += ["--continue-on-collection-errors", "--numprocesses=auto", "--maxprocesses=4"]
    tests += [str(path.relative_to(ROOT)) for path in files]
    job = ["train.py", f"out={folder / 'default'}", "tiny", "rollout.backend=shared"]
    against = [name for name in ("TRL", "vllm") if importlib.util.find_spec(name.lower())]
    benchmark = ["benchmarks/step_time.py", "rollout.backend=shared", "--steps=1"]
    if not on_gpu:
        job += [*TINY_JOB, "rollout.static=on"]
        if not simulated_gpu.why_not():
            tests, job = [SIMULATOR, *tests], [SIMULATOR, *job]
        benchmark = [*benchmark[:2], "rollout.static=on", *benchmark[2:], *TINY_BENCHMARK]
        against = against or ["generate"]
    else:
        against.insert(0, "eager")
        if torch.cuda.get_device_properties(0).total_memory < 70e9:
            benchmark.append("--model=random-0.5B")
    benchmark += ["--against", *against]
    return [
        [Part("GPU tests", tests, 190 if on_gpu else 900), Part("Default job", job, 190)],
        [Part("Benchmark", benchmark, 270)],
    ]


def run(part: Part) -> Outcome:
    began = time.monotonic()
    with subprocess.Popen(
        [sys.executable, *part.arguments],
        cwd=ROOT,
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # so that its own children can be ended with it
    ) as process:
        try:
            output, errors = process.communicate(timeout=part.seconds)
            verdict = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            (output, errors), verdict = process.communicate(), "ran out of time"
    lines = [f"python {' '.join(part.arguments)}", "", *output.splitlines(), ""]
    lines += filter(CHOICES.match, errors.splitlines())
    if verdict != "passed":
        lines += ["", *errors.splitlines()[-80:]]
    body = "\n".join(f"    {line}".rstrip() for line in lines)
    seconds = time.monotonic() - began
    print(f"{part.title}: {verdict}, after {seconds:.0f} s", flush=True)
    return Outcome(verdict, f"## {part.title}: {verdict}, after {seconds:.0f} s\n\n{body}\n")


def heading(on_gpu: bool) -> str:
    note = ""
    if on_gpu:
        card = torch.cuda.get_device_properties(0)
        title = f"{card.name}, {card.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"
    elif reason := simulated_gpu.why_not():
        title = f"no GPU ({distributed.why_no_accelerator()})"
        note = f"\nThe GPU tests are skipped and the rest runs on the CPU, since {reason}.\n"
    else:
        title = f"a simulated GPU ({distributed.why_no_accelerator()})"
        note = "\nNo time here is a GPU's: the kernels are the CPU's, and so is the benchmark.\n"
    versions = dict.fromkeys(LIBRARIES, "is not installed")
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"# GPU check: {title}\n\n{time.strftime('%Y-%m-%d')}. {libraries}.\n{note}"


def check(plan: list[list[Part]], opening: str, report: Path) -> bool:
    """The report is written after each stage, in case a later one takes the machine down."""
    outcomes: list[Outcome] = []
    report.parent.mkdir(parents=True, exist_ok=True)
    for stage in plan:
        with ThreadPoolExecutor() as pool:
            outcomes += pool.map(run, stage)
        report.write_text("\n".join([opening, *(outcome.text for outcome in outcomes)]), "utf-8")
    return all(outcome.verdict == "passed" for outcome in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"))
    report, on_gpu = parser.parse_args().out, torch.cuda.is_available()
    if not on_gpu and os.environ.get("CI") and (reason := simulated_gpu.why_not()):
        sys.exit(f"error: CI may not skip the GPU tests, but {reason}")
    print(opening := heading(on_gpu), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        passed = check(stages(on_gpu, Path(folder)), opening, report)
    print(f"The report is in {report}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()

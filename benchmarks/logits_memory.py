"""Peak memory of log-probs and their backward, in slices and from full logits.

    python benchmarks/logits_memory.py

4,096 reply tokens and an output layer of 152,000 x 896, whose gradient is being accumulated, as in
training. Each way runs on the CPU in a process of its own. The figure is the rise of its peak.
"""

import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from torch.nn.functional import linear

from harness import memory
from support import logprobs

TOKENS, VOCABULARY, WIDTH = 4096, 152_000, 896


def rise(way: str) -> int:
    weight = torch.empty(VOCABULARY, WIDTH).normal_(std=0.02).requires_grad_()
    weight.grad = torch.zeros_like(weight)
    states = torch.randn(TOKENS, WIDTH, requires_grad=True)
    targets, before = torch.randint(VOCABULARY, (TOKENS,)), memory.peak_bytes()
    if way == "slices":
        chosen, _ = logprobs.from_states(linear, targets, False, states, weight)
    else:
        chosen, _ = logprobs.from_logits(linear(states, weight), targets, False)
    chosen.sum().backward()
    return (memory.peak_bytes() or 0) - (before or 0)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(f"{sys.argv[1]}: {memory.readable(rise(sys.argv[1]))}")
    else:
        print(f"the logits alone: {memory.readable(4 * TOKENS * VOCABULARY)}", flush=True)
        for way in ("slices", "full"):
            subprocess.run([sys.executable, __file__, way], check=True)

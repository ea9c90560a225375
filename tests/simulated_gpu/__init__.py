"""A simulated CUDA card for a CPU build of torch.

    python tests/simulated_gpu train.py tiny steps=3
    python tests/simulated_gpu -m pytest -m gpu
    torchrun --nproc-per-node=2 tests/simulated_gpu train.py tiny parallel.shard=full

The command takes Python's own arguments, and the processes that it starts have the card too.
SIMULATED_GPU_GB (85) is its memory, and SIMULATED_GPU_SM (90) its version: 80 is an A100.

Tensors are plain tensors on "cuda", so CUDA's autocast, autograd's device threads and every
`device.type == "cuda"` branch run. The kernels are the CPU's, behind CUDA's rules about devices,
waits, graphs and memory. card.py has the counters and hooks. It cannot show a GPU's times, its
kernels' rounding, races between streams, or faults in Triton, NCCL and vLLM.
"""

import os

from simulated_gpu.build import SHIM_VARIABLE, why_not

__all__ = ["IS_ON", "why_not"]

IS_ON = SHIM_VARIABLE in os.environ
if IS_ON:
    import torch  # noqa: F401  (it plugs the card in, which needs our other modules whole)

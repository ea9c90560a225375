"""Python runs this as it starts. A process that goes on to import torch gets the simulated card."""

import ctypes
import importlib.machinery
import os
import sys
from pathlib import Path


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        import_torch = spec.loader.exec_module

        def import_with_card(module):
            ctypes.CDLL(os.environ["SIMULATED_GPU_SHIM"])  # before torch asks whether it has CUDA
            import_torch(module)
            importlib.import_module("simulated_gpu.install").install()

        spec.loader.exec_module = import_with_card
        return spec


if "SIMULATED_GPU_SHIM" in os.environ:
    sys.path.append(str(Path(__file__).parents[2]))
    sys.meta_path.insert(0, TorchFinder())

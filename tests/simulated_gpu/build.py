"""Compiles the shim, once for each version of its source and of torch. It imports no torch."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
SHIM_VARIABLE = "SIMULATED_GPU_SHIM"


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).resolve().parent


def compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


def why_not():
    """The reason that the card cannot be simulated here, if there is one."""
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if any(any(torch_folder().glob(f"lib/libtorch_{kind}.so")) for kind in ("cuda", "hip", "xpu")):
        return "the simulated GPU needs a CPU build of torch"
    if not compiler():
        return "the simulated GPU needs a C++ compiler: apt install g++"
    return None


def shim():
    from filelock import FileLock

    torch = torch_folder()
    inputs = [HERE / "shim.cpp", HERE / "allocator.h", torch / "version.py"]
    key = hashlib.sha256(b"".join([bytes(torch), *map(Path.read_bytes, inputs)])).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flatzero"
    cache.mkdir(parents=True, exist_ok=True)
    library = cache / f"simulated-gpu-{key[:16]}.so"
    with FileLock(library.with_suffix(".lock")):  # ranks start together
        if not library.exists():
            unfinished = library.with_suffix(".part")
            command = [compiler(), "-std=c++20", "-shared", "-fPIC", inputs[0], "-o", unfinished]
            command += [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
            subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
            unfinished.replace(library)
    return library

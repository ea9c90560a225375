import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[0] = str(HERE.parent)

from simulated_gpu import build  # noqa: E402

if reason := build.why_not():
    sys.exit(f"error: {reason}")
os.environ[build.SHIM_VARIABLE] = str(build.shim())
searched = [str(HERE / "site"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, searched))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])

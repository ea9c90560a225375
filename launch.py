"""The `flatzero` command, which is also `python launch.py` and `torchrun -m flatzero.launch`.

It runs train.py, unless its first argument names another of SCRIPTS.

The modules import each other by their bare names. Putting their folder first on the path keeps
that working, without a bare `model` or `distributed` in site-packages.
"""

import runpy
import sys
from pathlib import Path

SCRIPTS = {name: f"{name}.py" for name in ("evaluate", "compare", "data", "ranks")}
SCRIPTS |= {name: f"harness/{name}.py" for name in ("export", "report")}


def main() -> None:
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder))
    script = SCRIPTS[sys.argv.pop(1)] if sys.argv[1:] and sys.argv[1] in SCRIPTS else "train.py"
    runpy.run_path(str(folder / script), run_name="__main__")


if __name__ == "__main__":
    main()

"""What the components stand on. Of them, only config is imported here."""

import sys

# train.py, evaluate.py and the Makefile run this first, so an old Python gets no further.
if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        f"error: flatzero needs Python 3.11 or newer, and this is {sys.version.split()[0]}. "
        "With make, name another: make run PYTHON=python3.12"
    )

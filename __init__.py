"""This folder as the installed package: `from flatzero.train import train`."""

import sys
from importlib import import_module

if __name__ == "flatzero":  # pytest imports this file too, under the name of the checkout
    sys.meta_path.insert(0, import_module("flatzero.support.imports").Package)

"""Started by test_recipes.py in a fork: a run, and the same with a resume, in each layout."""

import sys
from unittest import mock

sys.path.insert(0, ".")  # the fork

import train


def main(folder, layouts, *job):
    for name, settings in (layout.split(":") for layout in layouts.split(",")):
        for run, steps in ("whole", 4), ("resumed", 2), ("resumed", 4):
            train.train([*job, *settings.split(), f"steps={steps}", f"out={folder}/{name}-{run}"])


if __name__ == "__main__":
    with mock.patch("harness.log.Log.plot"):
        main(*sys.argv[1:])

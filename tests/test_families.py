"""benchmarks/families.py reads its table from what start-up prints."""

import pytest
from helpers import python


@pytest.mark.slow
def test_the_table_has_a_row_for_each_outcome():
    result = python("benchmarks/families.py", "table", "Llama", "Bloom", "GPT-2")
    assert result.returncode == 0, result.stderr
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:]]
    assert [row[:4] + row[5:] for row in rows] == [
        ["Llama, GPT-2", "Shared prompts", "`shared`", "Yes"],
        ["Bloom", "Padded rows", "`hf`", "No", "the model has attention code of its own"],
    ]

"""The benchmark runs to its end. No test looks at how fast."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SPEED = Path(__file__).parents[1] / "benchmarks" / "speed.py"


@pytest.mark.slow
def test_every_cell_is_a_figure_or_a_refusal_with_its_reason():
    options = "--device=cpu --networks=small_cnn --classes=345 --steps=2"
    command = [sys.executable, SPEED, *options.split(), "--presets", "lead", "comet", "source"]
    table = subprocess.check_output(command, text=True)
    rows = [line.split(" | ") for line in table.splitlines() if line.startswith("| small_cnn")]
    measured = {
        row[2]: [bool(re.fullmatch(r"[\d.]+ \([\d.]+ GB\)", cell)) for cell in row[3:7]]
        for row in rows
    }
    assert measured == {
        "lead": [False] * 4,
        "comet": [True] * 4,
        "source": [True, True, False, True],
    }
    assert "345 classes leave no unknown subspace" in table

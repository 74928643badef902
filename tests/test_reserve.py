"""A library user's steps keep their memory, and the host gets it back. Run in a fresh process."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sfda import Adapter, SourceModel
from sfda._utils.process import IN_GLIBC
from sfda.models import Architecture


def memory():
    """The page faults so far, and the resident pages."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    return int(fields[7]), int(fields[21])


def stream():
    model = SourceModel.create(Architecture("small_cnn", 0), ["a", "b"], image_size=128)
    adapter = Adapter.from_preset("bn", model)
    images = torch.zeros(96, 3, 128, 128, dtype=torch.uint8)  # The first activation has 50 MB.
    states = [memory()]
    for _ in range(12):
        adapter.step(images)
        states.append(memory())
    del adapter
    gc.collect()
    return [*states, memory()]


@pytest.mark.skipif(not IN_GLIBC, reason="Other allocators are left alone.")
def test_later_steps_fetch_no_pages_and_a_deleted_adapter_returns_them():
    faults, resident = zip(
        *json.loads(subprocess.check_output([sys.executable, __file__])), strict=True
    )
    activation = 50e6 / 4096
    if faults[1] - faults[0] < activation:
        pytest.skip("This system's pages are huge, so there is nothing to save.")
    assert faults[12] - faults[8] < 2 * activation  # Without a reserve: 8 and more.
    assert resident[12] - resident[13] > activation


if __name__ == "__main__":
    print(json.dumps(stream()))

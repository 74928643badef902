"""Streams of several domains, and streams sorted by class."""

import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest
import torch
from helpers import (
    SOURCE_CLASSES,
    TARGET_CLASSES,
    assert_same_run,
    command_line,
    predictions,
    run,
    same_state,
    weights,
    write_images,
)
from hypothesis import given
from hypothesis import strategies as st
from test_resume import SignalAfter, attempt

from sfda import InputError
from sfda.data import DomainImages, ImageSet, StreamLoader


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("domains")
    write_images(root / "dim", TARGET_CLASSES, 37, shifted=True)
    write_images(root / "007", SOURCE_CLASSES, 19, shifted=False)
    return root


@pytest.fixture
def options(source_folder):
    return {"model.source": source_folder, "data.domains": "[dim,007]"}


def part(row, level):
    return Path(row["path"]).parts[level]


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=4),
    st.integers(1, 9),
    st.booleans(),
    st.integers(0, 2),
)
def test_batches_keep_to_one_domain_in_every_epoch(sizes, batch_size, by_class, epoch):
    sets = [ImageSet(list(map(str, range(n))), ["abc"[i % 3] for i in range(n)]) for n in sizes]
    images = DomainImages.join([(str(index), part) for index, part in enumerate(sets)])
    loader = StreamLoader(images, batch_size, sort_by_class=by_class)
    loader._read = iter  # The ids of each batch, without images.
    loader.set_epoch(epoch)
    batches = [ids.tolist() for ids in loader]
    order = [i for ids in batches for i in ids]
    assert sorted(order) == list(range(sum(sizes)))
    owners = [{loader.images.domains[i] for i in ids} for ids in batches]
    assert owners == [{d} for d, n in enumerate(sizes) for _ in range(0, n, batch_size)]
    assert len(loader) == len(batches)
    for index, owner in enumerate(owners):
        assert list(loader.domain_batches(index)) == [i for i, o in enumerate(owners) if o == owner]
    if by_class:
        keys = [(loader.images.domains[i], loader.images.classes[i]) for i in order]
        assert len(list(groupby(keys))) == len(set(keys))


def test_a_class_stays_one_however_each_domain_spells_it():
    first, second = ImageSet(["1"], ["Alarm Clock"]), ImageSet(["2", "3"], ["alarm_clock", "cow"])
    images = DomainImages.join([("a", first), ("b", second), ("a", first)])
    assert images.labels(["bed", "alarm_clock"]).tolist() == [1, 1, 2, 1]
    assert images.domain_names == ["a", "b", "a (2)"]


@pytest.mark.parametrize(("mixed", "turns"), [(False, [2]), (True, range(10, 56))])
def test_each_domain_is_scored_on_its_own_rows(root, options, mixed, turns):
    results = run("fit", root, "run", "tent", **options, **{"data.mix_domains": mixed})
    rows = predictions("run")
    assert len(list(groupby(part(row, -3) for row in rows))) in turns
    assert list(results["per_domain"]) == ["dim", "007"]
    for name, scores in results["per_domain"].items():
        right = [row["prediction"] == part(row, -2) for row in rows if part(row, -3) == name]
        assert scores["n_samples"] == len(right)
        assert scores["metrics"]["accuracy"] == pytest.approx(sum(right) / len(right))
        alone = {"model.source": options["model.source"], "model.threshold": 1}
        assert scores["source_metrics"] == pytest.approx(
            run("test", root / name, name, **alone)["metrics"]
        )


def test_one_domain_can_be_sorted_by_class(root, source_folder):
    run(
        "fit",
        root / "dim",
        "run",
        "bn",
        **{"model.source": source_folder, "data.sort_by_class": True},
    )
    classes = [name for name, _ in groupby(part(row, -2) for row in predictions("run"))]
    assert sorted(classes) == TARGET_CLASSES


@pytest.mark.parametrize("preset", ["tent", "gmm_comet"])
def test_reset_equals_a_run_on_that_domain_alone(preset, root, options):
    shared = options | {"data.shuffle": False, "data.batch_size": 8, "model.lr_decay": True}
    run("fit", root / "007", "alone", preset, **shared | {"data.domains": None})
    for policy in ("reset", "carry_on"):
        run("fit", root, policy, preset, **shared, **{"model.at_new_domain": policy})
    assert predictions("reset")[37:] == predictions("alone") != predictions("carry_on")[37:]
    assert same_state(weights("reset"), weights("alone"))
    assert not torch.equal(*(weights(n)["model.backbone.1.bias"] for n in ("carry_on", "alone")))


def test_reset_survives_an_interruption_after_every_batch(root, options):
    options |= {"model.at_new_domain": "reset"}
    attempt(command_line(root, "whole", "roid", **options))
    pieces = command_line(root, "pieces", "roid", **options)
    assert [attempt(pieces, SignalAfter(1)) for _ in range(5)] == [143] * 4 + [0]
    assert_same_run("pieces", "whole")


@pytest.mark.slow
def test_reset_on_two_ranks_equals_one(root, options):
    options |= {
        "model.at_new_domain": "reset",
        "data.batch_size": 18,
    }  # Both end in a batch of one.
    run("fit", root, "one", "roid", **options)
    args = command_line(root, "two", "roid", **options, **{"trainer.devices": 2})
    subprocess.run([Path(sys.executable).with_name("sfda"), "fit", *args], check=True, timeout=600)
    assert_same_run("two", "one", tolerance=1e-3)


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("shot", {"model.at_new_domain": "reset"}, "fit each domain by itself"),
        ("bn", {"model.at_new_domain": "reset", "data.mix_domains": True}, "in turn"),
        ("bn", {"data.mix_domains": True, "data.domains": None}, "needs domains"),
        ("bn", {"data.sort_by_class": True, "data.labelled": False}, "needs a label"),
        ("bn", {"data.domains": "[dim,dim]", "data.holdout_fraction": 0.2}, "held-out"),
        ("bn", {"data.domains": "[dim,fog]"}, "fog does not exist"),
    ],
)
def test_a_stream_that_makes_no_sense_is_refused(preset, changes, message, root, options):
    with pytest.raises(InputError, match=message):
        run("fit", root, "run", preset, **options | changes)

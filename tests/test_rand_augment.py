"""RandAugment against torchvision's operations, one image at a time."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode, v2

from sfda._utils.errors import InputError
from sfda._utils.randomness import SampleRng
from sfda.data import RandAugment
from sfda.data.rand_augment import OPERATIONS

SIDE = 48
THEIRS = v2.RandAugment._AUGMENTATION_SPACE


def smooth_images(count):
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return (F.interpolate(coarse, SIDE, mode="bilinear") * 220 + 10).to(torch.uint8)


def by_torchvision(image, name, magnitude):
    theirs = v2.RandAugment()
    amounts, signed = (v2.AutoAugment._AUGMENTATION_SPACE | THEIRS)[name]
    amounts = amounts(31, SIDE, SIDE)
    amount = 0.0 if amounts is None else float(amounts[abs(magnitude)])
    amount = -amount if signed and magnitude < 0 else amount
    return theirs._apply_image_or_video_transform(
        image, name, amount, InterpolationMode.BILINEAR, theirs._fill
    )


def by_us(images, names, magnitudes):
    choices = torch.tensor([[OPERATIONS.index(name) for name in own] for own in names])
    return 255 * RandAugment(padding="zeros").apply(
        images / 255, choices, torch.tensor(magnitudes) / 30
    )


@pytest.mark.parametrize("magnitude", [0, 9, -9, 22, -30])
def test_each_operation_matches_torchvision(magnitude):
    names = [*THEIRS, "Invert"]
    images = smooth_images(len(names))
    ours = by_us(images, [[name] for name in names], [[magnitude]] * len(names))
    for image, name, result in zip(images, names, ours, strict=True):
        # torchvision rounds to eight bits, twice in some operations.
        assert (result - by_torchvision(image, name, magnitude)).abs().max() < 2, name


@pytest.mark.parametrize(
    "names", [("Rotate", "TranslateX"), ("TranslateY", "ShearX"), ("Contrast", "Solarize")]
)
def test_two_operations_apply_in_order(names):
    image = expected = smooth_images(1)
    for name in names:
        expected = by_torchvision(expected, name, 12)
    difference = (by_us(image, [names], [[12, 12]]) - expected).abs()
    assert difference[..., 16:32, 16:32].median() < 1.5


@given(st.integers(0, 1000), st.integers(1, 4), st.floats(0, 30), st.booleans())
def test_an_image_gets_the_same_valid_view_in_any_batch(seed, num_ops, magnitude, vary):
    view, rng = RandAugment(num_ops, magnitude, vary), SampleRng(seed, 0, torch.arange(6))
    images = smooth_images(6) / 255
    images[0] = 0.5  # Nothing to stretch or to equalise.
    before = images.clone()
    together = view(images, rng, flips=True)
    assert torch.equal(images, before)
    assert 0 <= together.min() <= together.max() <= 1
    torch.testing.assert_close(view(images[4:], rng[4:], flips=False), together[4:])


def test_draws_cover_the_operations_and_both_signs_evenly(monkeypatch):
    monkeypatch.setattr(RandAugment, "apply", lambda self, images, *draws: draws)
    rng = SampleRng(0, 0, torch.arange(4000))
    choices, levels = RandAugment(magnitude=15)(None, rng, flips=False)
    shares = choices.flatten().bincount() / choices.numel()
    assert shares.tolist() == pytest.approx([1 / len(OPERATIONS)] * len(OPERATIONS), abs=0.01)
    assert levels.unique().tolist() == [-0.5, 0.5]
    assert abs(levels.mean()) < 0.02
    choices, levels = RandAugment(magnitude=15, vary=True, invert=False)(None, rng, flips=False)
    assert {OPERATIONS[index] for index in choices.unique()} == set(THEIRS)
    assert levels.abs().mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("setting", [{"num_ops": 0}, {"magnitude": 31}, {"padding": "grey"}])
def test_bad_settings_are_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        RandAugment(**setting)

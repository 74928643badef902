import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as vision
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from sfda._utils.randomness import SampleRng
from sfda.data import JitterAndWarp, image_ops
from sfda.models import Preprocessing


def images(seed, count=3, size=12):
    pixels = torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(seed))
    pixels[:, :, 0, :3] = torch.tensor([0.0, 0.5, 1.0])  # Greys have no hue.
    return pixels


def rng(ids, epoch=0, seed=0):
    return SampleRng(seed, epoch, torch.as_tensor(ids))


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "gamma", "hue"])
@given(seed=st.integers(0, 99), amounts=st.lists(st.floats(0.5, 1.5), min_size=3, max_size=3))
def test_colour_operation_is_torchvisions_with_an_amount_per_image(name, seed, amounts):
    amounts = [amount - (name == "hue") for amount in amounts]
    reference = getattr(vision, f"adjust_{name}")
    expected = torch.stack([reference(*pair) for pair in zip(images(seed), amounts, strict=True)])
    result = getattr(image_ops, name)(images(seed), torch.tensor(amounts).view(3, 1, 1, 1))
    torch.testing.assert_close(result, expected, atol=2e-5, rtol=0)


@given(st.lists(st.floats(0.001, 2), min_size=3, max_size=3))
def test_blur_is_torchvisions(sigmas):
    pairs = zip(images(0), sigmas, strict=True)
    expected = torch.stack([vision.gaussian_blur(image, [5, 5], [sigma]) for image, sigma in pairs])
    torch.testing.assert_close(image_ops.gaussian_blur(images(0), torch.tensor(sigmas)), expected)


def test_warp_is_torchs_affine_resampling():
    matrices, batch = images(1)[:, 0, 1:3, :3] * 2 - 1, images(0)[..., :9]
    grid = F.affine_grid(matrices, list(batch.shape), align_corners=False)
    expected = F.grid_sample(batch, grid, padding_mode="border", align_corners=False)
    torch.testing.assert_close(image_ops.warp(batch, matrices, "border"), expected)


def test_view_depends_on_seed_epoch_and_id_alone():
    view, batch = JitterAndWarp(), images(0)[:1].repeat(6, 1, 1, 1)
    whole = view(batch, rng(range(6)), True)
    assert torch.equal(batch[5], images(0)[0])
    assert 0 <= whole.min() < whole.max() <= 1
    torch.testing.assert_close(view(batch[:2], rng([4, 1]), True), whole[[4, 1]])
    others = [whole[1:2], view(batch[:1], rng([0], 1), True), view(batch[:1], rng([0], 0, 1), True)]
    assert all((other - whole[0]).abs().mean() > 0.05 for other in others)


@pytest.mark.parametrize(("flips", "mirrored"), [(True, 0.5), (False, 0)])
def test_view_keeps_the_picture_and_mirrors_only_if_allowed(flips, mirrored):
    batch = torch.zeros(400, 3, 32, 32)
    batch[:, :, 14:18, 2:10] = 1  # A bar whose centre is 10 pixels left of the image's.
    mass = JitterAndWarp(noise=0)(batch, rng(range(400)), flips).mean(dim=1)
    mass = (mass - mass.amin(dim=(1, 2), keepdim=True)).sum(dim=1)
    centre = (mass * (torch.arange(32) - 15.5)).sum(dim=1) / mass.sum(dim=1)
    assert (centre > 0).float().mean().item() == pytest.approx(mirrored, abs=0.07)
    assert centre.abs().mean().item() == pytest.approx(10, abs=0.7)
    assert 4 < centre.abs().min() < 6.5  # A shift of up to 4 pixels, at a scale down to 0.9.


def test_random_crops_are_windows_of_the_image_and_cover_every_offset():
    ramp = torch.arange(100, dtype=torch.uint8).view(10, 10).expand(200, 3, 10, 10)
    crops = Preprocessing(8, margin=2, flips=False).crop(ramp, rng(range(200)))
    assert set(crops[:, 0, 0, 0].tolist()) == {0, 1, 2, 10, 11, 12, 20, 21, 22}
    assert torch.equal(crops - crops[:, :, :1, :1], ramp[:, :, :8, :8])


def test_draws_are_uniform_and_unrelated():
    draws = torch.cat([rng(range(5000)).uniform("a", 2), rng(range(5000)).uniform("b")], dim=1)
    assert kstest(draws.flatten(), "uniform").pvalue > 0.01
    columns = torch.cat([draws[1:], draws[:-1]], dim=1).T
    assert (torch.corrcoef(columns) - torch.eye(6)).abs().max() < 0.05

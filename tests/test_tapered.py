"""The norm mode that corrects more deeply as the shift grows."""

import pytest
import torch
import torch.nn.functional as F
from helpers import load_images
from torch import nn

from sfda import Adapter
from sfda._utils.ranks import Ranks
from sfda.models.norm import replace_batch_norms
from sfda.models.tapered import normalization_for


def tapered_step(x):
    """Three norm layers whose source statistics are 0 and 1, then one without spatial axes."""
    layers = [nn.BatchNorm2d(2) for _ in range(3)]
    for layer in layers:
        nn.init.ones_(layer.bias)
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(2))
    replace_batch_norms(network)
    normalization = normalization_for("tapered", network)
    with normalization.applied(network, len(x), len(x), Ranks()) as measured:
        y = network(x)
    normalization.commit(measured, len(x))
    return network, y


def standard_images():
    x = torch.randn(32, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    return F.instance_norm(x)


def test_tapering_follows_the_shift_in_the_first_layer():
    x = standard_images() + 0.3**0.5  # A shift of 0.3: half of the full one.
    network, y = tapered_step(x)
    torch.testing.assert_close(network[0].running_mean, torch.full((2,), 0.3**0.5))
    assert network[0].own_share.item() == pytest.approx(0.09, abs=1e-4)
    torch.testing.assert_close(network(x), y)
    middle = 0.5**1.5  # Its input has the mean 1, and that of the last layer 2 − middle.
    means = [layer.running_mean[0].item() for layer in network[1:3]]
    assert means == pytest.approx([middle, 0.5**3 * (2 - middle)], abs=1e-3)


def test_a_large_shift_removes_the_brightness_of_each_image():
    brightness = torch.linspace(1, 3, 32).view(-1, 1, 1, 1)
    network, y = tapered_step(standard_images() + brightness)
    torch.testing.assert_close(y, torch.ones(32, 2), atol=1e-3, rtol=0)
    assert network[-1].running_var.tolist() == [1, 1]


def test_a_saved_model_predicts_alike_and_adapts_again(model, target_images, tmp_path):
    images, adapter = load_images(target_images)[0], Adapter(model, norm="tapered")
    adapter.step(images // 2)
    assert adapter.model.backbone[1].own_share > 0
    adapter.save(tmp_path / "model")
    loaded = Adapter.load(tmp_path / "model")
    torch.testing.assert_close(loaded.predict(images), adapter.predict(images))
    assert Adapter.from_preset("bn", loaded.model).model.backbone[1].own_share is None

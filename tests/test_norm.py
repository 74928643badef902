from copy import deepcopy

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from sfda._utils.ranks import Ranks
from sfda.models.norm import Normalization, replace_batch_norms


def networks(layer):
    """A layer with made-up weights and statistics, and our replacement for it."""
    torch.manual_seed(0)
    for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(values, 0.5, 2)
    ours = nn.Sequential(deepcopy(layer))
    replace_batch_norms(ours)
    return nn.Sequential(layer), ours


def step(network, normalization, x):
    with normalization.applied(network, len(x), len(x), Ranks()) as measured:
        y = network(x)
    normalization.commit(measured, len(x))
    return y


@pytest.mark.parametrize("mode", ["frozen", "batch"])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, BatchNormAct2d])
def test_outputs_and_gradients_are_those_of_the_replaced_layer(kind, mode):
    theirs, ours = networks(kind(3))
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    x, direction = torch.randn(5, 3, 4, 4, requires_grad=True), torch.randn(5, 3, 4, 4)
    results = theirs.train(mode == "batch")(x), step(ours, Normalization(mode), x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, direction) for y in results))


def test_batch_mode_stores_the_statistics_of_all_images_seen():
    _, ours = networks(nn.BatchNorm1d(3))
    x = torch.randn(100, 3) + torch.arange(100)[:, None] / 20  # It drifts, like a sorted stream.
    normalization = Normalization("batch")
    for batch in x.split([40, 1, 2, 57]):
        step(ours, normalization, batch)
    torch.testing.assert_close(ours[0].running_mean, x.mean(dim=0))
    torch.testing.assert_close(ours[0].running_var, x.var(dim=0, correction=0))


def test_a_single_image_barely_moves_the_statistics():
    theirs, ours = networks(nn.BatchNorm1d(3))
    x = torch.full((1, 3), 2.0)
    y = step(ours, Normalization("batch"), x)
    torch.testing.assert_close(ours[0].running_mean, (31 * theirs[0].running_mean + 2) / 32)
    torch.testing.assert_close(y, ours(x))


def test_running_mode_normalises_with_what_it_then_stores():
    theirs, ours = networks(nn.BatchNorm2d(3))
    x = 5 + torch.randn(8, 3, 4, 4)
    y = step(ours, Normalization("running"), x)
    assert (ours[0].running_mean > theirs[0].running_mean).all()
    torch.testing.assert_close(y, ours(x))

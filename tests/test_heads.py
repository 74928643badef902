"""Each kind of head keeps its answers through wrapping, adapting, saving and exporting."""

import pytest
import torch
import torch.nn.functional as F
from test_wrapping import NAMES, adapted, pooled, trained
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from sfda import Adapter, InputError, SourceModel
from sfda.export import export_onnx, export_weights

OPTIONS = {"image_size": (8, 12), "mean": 0, "std": 1}


class Net(nn.Module):
    """Feature maps of six channels, and then ``top(self, maps, their mean)``."""

    def __init__(self, top, **parts):
        super().__init__()
        self.body, self.pool, self.top = pooled()[:3], pooled()[3:5], top
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        maps = self.body(x)
        return self.top(self, maps, self.pool(maps))


class CosineLinear(nn.Linear):
    def forward(self, x):
        return 16 * F.linear(F.normalize(x), F.normalize(self.weight))


def linear(top=lambda z: z, outputs=3, bias=True, form=lambda layer: layer):
    return lambda: Net(lambda net, _, x: top(net.fc(x)), fc=form(nn.Linear(6, outputs, bias)))


def convolution(top):
    return lambda: Net(top, fc=nn.Conv2d(6, 3, 1))


def softmax(scores):
    return scores.softmax(dim=1)


def same(scores):
    return scores


def binary(positive):
    return torch.stack([1 - positive.flatten(), positive.flatten()], dim=1)


# How to make the network, and how to read the classes' probabilities from what it returns.
LINEAR = {
    "plain": (linear(), softmax),
    "no bias": (linear(bias=False), softmax),
    "weight norm": (linear(form=weight_norm), softmax),
    "temperature": (linear(lambda z: z / 0.07), softmax),
    "scaled in place, then softmax": (linear(lambda z: softmax(z.mul_(3))), same),
    "learned scale": (
        lambda: Net(
            lambda net, _, x: net.fc(F.normalize(x)) * net.scale.exp(),
            fc=nn.Linear(6, 3, bias=False),
            scale=nn.Parameter(torch.tensor(2.0)),
        ),
        softmax,
    ),
    "convolution after pooling": (
        convolution(lambda net, _, x: net.fc(x[..., None, None])),
        lambda scores: softmax(scores.flatten(1)),
    ),
    "convolution before pooling": (convolution(lambda net, m, _: net.fc(m).mean((2, 3))), softmax),
    "two averaged": (
        lambda: Net(
            lambda net, maps, x: (net.fc(x) + net.other(maps.amax((2, 3)))) / 2,
            fc=nn.Linear(6, 3),
            other=nn.Linear(6, 3),
        ),
        softmax,
    ),
    "one logit": (linear(lambda z: z[:, 0], outputs=1), lambda z: binary(z.sigmoid())),
    "one sigmoid": (linear(torch.sigmoid, outputs=1), binary),
}
NONLINEAR = {
    "cosine layer": (
        lambda: Net(lambda net, _, x: net.fc(x), fc=CosineLinear(6, 3, False)),
        softmax,
    ),
    "cosine in forward": (
        lambda: Net(
            lambda net, _, x: (x, softmax(9 * F.normalize(x) @ F.normalize(net.w, dim=0))),
            w=nn.Parameter(torch.randn(6, 3)),
        ),
        lambda returned: returned[1],
    ),
    "ReLU before pooling": (convolution(lambda n, m, _: n.fc(m).relu().mean((2, 3))), softmax),
    "clamped": (linear(lambda z: z.clamp(-5, 5)), softmax),
    "shifted sigmoid": (linear(lambda z: (z - 1).sigmoid(), outputs=1), binary),
}
HEADS = LINEAR | NONLINEAR


def wrapped(kind):
    make, read = HEADS[kind]
    network, images = trained(make()).eval(), torch.rand(5, 3, 8, 12)
    names = NAMES[: read(network(images)).shape[1]]
    return network, SourceModel.wrap(network, names, **OPTIONS), images


def exported_probs(model, kind, images):
    make, read = HEADS[kind]
    export_weights(model, "mine.pt")
    network = make().eval()
    assert torch.load("mine.pt").keys() == network.state_dict().keys()
    network.load_state_dict(torch.load("mine.pt"))
    return read(network(images))


@pytest.mark.parametrize("kind", HEADS)
def test_head_keeps_its_probabilities_there_and_back(kind):
    network, model, images = wrapped(kind)
    before = HEADS[kind][1](network(images))
    torch.testing.assert_close(softmax(model(images).logits), before)
    assert isinstance(model.head, nn.Linear) == (kind in LINEAR)
    assert model(images).features.shape[1] == model.feature_dim == model.head.weight.shape[1]
    assert len(model.part("head")) + len(model.part("features")) == len(list(model.parameters()))
    assert set(model.backbone.parameters()) - set(model.part("head"))

    adapted(model, images).save("model")
    loaded = SourceModel.load("model", HEADS[kind][0]())
    after = softmax(loaded(images).logits)
    assert not torch.allclose(after.log(), before.log(), atol=1e-5)
    torch.testing.assert_close(exported_probs(loaded, kind, images), after)


@pytest.mark.parametrize("kind", HEADS)
def test_refitted_head_survives_the_export(kind):
    _, model, images = wrapped(kind)
    before, features, _ = model(images)
    weight, bias = torch.randn_like(model.head.weight), torch.randn(model.num_classes)
    weight[0] = 0
    assert model.set_head(weight, bias) == (kind in LINEAR)
    bias = None if kind in ("no bias", "learned scale") else bias
    expected = softmax(F.linear(features, weight, bias) if kind in LINEAR else before)
    torch.testing.assert_close(softmax(model(images).logits), expected)
    torch.testing.assert_close(exported_probs(model, kind, images), expected)


def test_head_that_cannot_hold_a_weight_is_left_as_it_was():
    model = SourceModel.wrap(linear(form=spectral_norm)(), NAMES, **OPTIONS)
    before = model.head.weight.clone()
    assert not model.set_head(10 * torch.randn(3, 6))
    assert torch.equal(model.head.weight, before)


@pytest.mark.parametrize("kind", ["plain", "weight norm", "two averaged", "cosine layer"])
def test_chosen_classes_keep_their_logits_and_their_columns(kind):
    _, whole, images = wrapped(kind)
    model = whole.with_classes(["cat", "bee", "ant"]).with_classes(["cat", "ant"])
    assert (model.class_names, whole.class_names) == (["cat", "ant"], NAMES)
    torch.testing.assert_close(model(images).logits, whole(images).logits[:, [2, 0]])

    adapted(model, images).save("model")
    loaded = SourceModel.load("model", HEADS[kind][0]())
    chosen = F.normalize(exported_probs(loaded, kind, images)[:, [2, 0]], p=1)
    torch.testing.assert_close(chosen, softmax(loaded(images).logits))
    assert "columns [2, 0]" in export_weights(loaded, "mine.pt").left_out[0]
    with pytest.raises(InputError, match=r"no class cats\. It has cat"):
        whole.with_classes(["cats", "ant"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["two averaged", "one sigmoid", "cosine in forward"])
def test_head_exports_to_onnx(kind):
    import onnxruntime

    network, model, images = wrapped(kind)
    export_onnx(Adapter(model), "model.onnx")
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(
        ["logits"], {"images": images.numpy()}
    )
    torch.testing.assert_close(softmax(torch.tensor(logits)), HEADS[kind][1](network(images)))

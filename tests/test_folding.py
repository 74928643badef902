import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import batch_norm

from sfda.engine.folding import foldable_pairs, folded
from sfda.models import Architecture, SourceModel
from sfda.models.norm import batch_norms, replace_batch_norms


class Tangle(nn.Module):
    """Of four convolutions before a norm layer, only the first may be folded."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(4))

    def forward(self, x):
        x = self.norms[0](self.convs[0](x))
        read_twice = self.convs[1](x)
        x = self.norms[1](read_twice) + read_twice
        x = self.norms[2](self.convs[2](x).relu_())
        x = self.norms[3](self.convs[3](self.convs[3](x)))
        return x.mean(dim=(2, 3))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", None])
def test_folding_changes_no_output_and_no_gradient(name, monkeypatch):
    torch.manual_seed(0)
    model = SourceModel.create(Architecture(name or "small_cnn", 0), ["a", "b"], image_size=32)
    if not name:
        model.backbone, model.head = Tangle(), nn.Linear(3, 2)
        replace_batch_norms(model)
    for layer in batch_norms(model):
        for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
            nn.init.uniform_(values, 0.5, 1.5)
    images, weights = torch.rand(3, 3, 32, 32), list(model.parameters())
    assert len(foldable_pairs(model, images)) == (len(batch_norms(model)) if name else 1)

    normalized = []
    monkeypatch.setattr(F, "batch_norm", lambda *args: normalized.append(1) or batch_norm(*args))
    with folded(model, images):
        normalized.clear()
        logits = model(images).logits
    assert len(normalized) == (0 if name else 3)
    normalized.clear()
    expected = model(images).logits
    assert len(normalized) == len(batch_norms(model))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(y.sum(), weights) for y in (logits, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)

"""Any labeler works with any loss."""

import pytest
import torch

from sfda import Adapter
from sfda._utils.errors import InputError
from sfda._utils.randomness import seeded
from sfda.losses import Loss
from sfda.models import Architecture, SourceModel
from sfda.pseudo_labelers import PseudoLabeler
from sfda.testing import discover
from sfda.types import Batch

LABELERS, LOSSES = (
    [k for k in discover() if issubclass(k, base)] for base in (PseudoLabeler, Loss)
)
READS_ALL = (
    "CentroidLabeler",
    "CoLearnLabeler",
    "DecompositionLabeler",
    "OneVsAllLabeler",
    "SimulatedLabeler",
)
READS_MEAN_TEACHER = ("MeanTeacherLabeler", "NeighbourLabeler")
REFUSALS = dict.fromkeys(READS_ALL, "reads all images") | {"TrueLabeler": "needs labelled images"}


def make_model():
    with seeded(0), torch.no_grad():
        architecture = Architecture("small_cnn", bottleneck=16, weight_norm=False)
        model = SourceModel.create(architecture, list("abc"), image_size=8)
        model.get_parameter("bottleneck.0.weight").mul_(30)
        model.head.weight.mul_(10)  # Sure enough that every labeler selects something.
        model.prototypes, model.feature_mean = model.head.weight.detach(), torch.zeros(16)
        model.feature_covariance = torch.eye(16)
    return model


@pytest.mark.parametrize("labeler", LABELERS, ids=lambda kind: kind.__name__)
def test_labeler_makes_a_finite_update_with_every_loss(labeler):
    ids = torch.arange(24)
    batch = Batch(torch.rand(24, 3, 8, 8, generator=torch.Generator().manual_seed(0)), ids, ids % 4)
    updates = {}
    for loss in LOSSES:
        options = {"pseudo_labeler": labeler(), "loss": loss(), "offline": True}
        if loss.__name__ == "ReplayLoss" and labeler.__name__ in READS_MEAN_TEACHER:
            with pytest.raises(InputError, match="must be a PeriodicTeacher"):
                Adapter(make_model(), num_samples=24, **options)
            continue
        adapter = Adapter(make_model(), num_samples=24, **options)
        adapter.survey(adapter.full_dataset_pass([batch]), epoch=0, progress=0.0)
        updates[loss.__name__] = adapter.adapt(batch, adapter.optimization.optimize).update
    assert updates == dict.fromkeys(updates, "made")


@pytest.mark.parametrize("labeler", LABELERS, ids=lambda kind: kind.__name__)
def test_on_a_live_stream_a_labeler_runs_or_says_why_not(labeler):
    def step():
        return Adapter(make_model(), pseudo_labeler=labeler()).step(torch.rand(4, 3, 8, 8))

    if refusal := REFUSALS.get(labeler.__name__):
        with pytest.raises(InputError, match=refusal):
            step()
    else:
        assert len(step().labels) == 4

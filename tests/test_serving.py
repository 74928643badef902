"""Live streams and plain loaders."""

import gc
from pathlib import Path

import pytest
import torch
from helpers import TARGET_CLASSES, load_images, same_state
from lightning import Trainer
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.v2.functional import to_image

import sfda
from sfda import AdaptationModule, Adapter, InputError, SourceModel
from sfda.data import ImageLoader, find_images
from sfda.models import Preprocessing

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "accelerator": "cpu", "max_epochs": 1}


@pytest.fixture(scope="module")
def images(target_images):
    return load_images(target_images)[0][torch.randperm(53, generator=torch.manual_seed(0))]


def stream(adapter, batches):
    return torch.cat([adapter.step(batch).unknown_score for batch in batches])


@pytest.mark.parametrize("preset", ["comet", "gmm", "tent"])
def test_stream_of_any_batch_sizes_resets_and_resumes(source_folder, images, preset):
    batches = images[:30].split([1, 16, 2, 1, 10])
    adapter, other = (Adapter.from_preset(preset, SourceModel.load(source_folder)) for _ in "ab")
    expected = stream(adapter, batches)
    adapter.reset()
    assert same_state(adapter.state_dict(), other.state_dict())

    first = stream(adapter, batches[:2])
    adapter.predict(images)
    adapter.save_state("state.pt")
    other.load_state("state.pt")
    assert torch.equal(torch.cat([first, stream(other, batches[2:])]), expected)

    Path("state.pt").write_text("not a state")
    with pytest.raises(InputError, match=r"state\.pt is damaged"):
        other.load_state("state.pt")


def test_stream_keeps_no_tensor_per_batch(model, images):
    def tensors_after(steps):
        stream(adapter, [images[:8]] * steps)
        gc.collect()
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    adapter = Adapter.from_preset("comet", model)
    assert tensors_after(3) == tensors_after(20)


def test_image_of_the_input_size_is_taken_as_it_is(model, target_images):
    model.preprocessing = Preprocessing(16, margin=3)
    loader = ImageLoader(find_images(target_images), 53, shuffle=False)
    (batch,) = loader.bind(model, sfda._utils.ranks.Ranks(), model.device)
    pixels = load_images(target_images)[0]
    for resized in (batch.images, Adapter(model).as_batch(pixels).images):
        assert torch.equal(model.preprocessing.crop(resized), pixels)


class Endless(IterableDataset):
    def __init__(self, images):
        self.images = images

    def __iter__(self):
        return iter(self.images)


@pytest.mark.parametrize(
    "dataset",
    [
        lambda images: images,
        lambda images: TensorDataset(images / 255),
        lambda images: TensorDataset(images, torch.arange(53) % 7),
        lambda images: [{"image": image, "label": 0} for image in images],
        Endless,
    ],
)
def test_plain_loader_adapts_as_a_live_stream_does(source_folder, model, images, dataset):
    module = AdaptationModule.from_preset("tent", str(source_folder))
    Trainer(**QUIET).fit(module, DataLoader(dataset(images), 13))  # The last batch is one image.
    stream(adapter := Adapter.from_preset("tent", model), images.split(13))
    torch.testing.assert_close(module.model.state_dict(), adapter.model.state_dict())


def test_image_folders_labels_are_matched_by_name(model, target_images):
    dataset, module = ImageFolder(target_images, to_image), AdaptationModule(model)
    Trainer(**QUIET).test(module, DataLoader(dataset, 64), verbose=False)
    places = {"ant": 0, "bee": 1, "dog": 3, "eel": 4}
    assert module.last_step.labels.tolist() == [places[TARGET_CLASSES[i]] for i in dataset.targets]

"""Live streams, plain loaders and the exported model."""

import gc
import json
import os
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
from sfda.cli import export
from sfda.data import ImageLoader, find_images
from sfda.export import export_onnx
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
    with pytest.raises(InputError, match="Cannot read state"):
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
    stream(Adapter.from_preset("tent", model), images.split(13))
    torch.testing.assert_close(module.model.state_dict(), model.state_dict())


def test_image_folders_labels_are_matched_by_name(model, target_images):
    dataset, module = ImageFolder(target_images, to_image), AdaptationModule(model)
    Trainer(**QUIET).test(module, DataLoader(dataset, 64), verbose=False)
    places = {"ant": 0, "bee": 1, "dog": 3, "eel": 4}
    assert module.last_step.labels.tolist() == [places[TARGET_CLASSES[i]] for i in dataset.targets]


def session_of(file):
    import onnxruntime

    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(("preset", "threshold"), [("tent", 0.6), ("auto", 0.1)])
def test_exported_model_answers_as_the_adapted_one(model, images, preset, threshold):
    adapter = Adapter.from_preset(preset, model, threshold=threshold)
    stream(adapter, (images ^ 1).split(16))  # An image in auto's graph would tie with its own node.
    adapter.save("model")
    export.main("export", ["model"])
    session, expected = session_of("model/model.onnx"), adapter.predict(images)
    found = [torch.tensor(part) for part in session.run(None, {"images": (images / 255).numpy()})]
    assert 0 < (expected.labels == 4).sum() < 53
    torch.testing.assert_close(found, [*model(images)[:2], *expected], atol=1e-4, rtol=1e-4)
    names = session.get_modelmeta().custom_metadata_map["class_names"]
    assert json.loads(names) == model.class_names
    assert os.fsencode(Path(sfda.__file__).parent) not in Path("model/model.onnx").read_bytes()


def test_export_says_that_it_leaves_a_mixtures_decision_out(model):
    exported = export_onnx(Adapter.from_preset("gmm", model), "model.onnx")
    assert [output.name for output in session_of("model.onnx").get_outputs()] == [
        "logits",
        "features",
    ]
    assert "unknown decision of GMMPredictor" in exported.left_out[-1]

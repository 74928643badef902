"""An Adapter in someone's program: its inputs, copies, threads and saved folders."""

import pickle
from concurrent.futures import ThreadPoolExecutor, wait
from copy import deepcopy

import numpy as np
import pytest
import recording
import torch
from helpers import ADAPTATION_PRESETS, predictions, run, same_state
from PIL import Image
from safetensors.torch import load_file

from sfda import Adapter, InputError, SourceModel
from sfda.types import Batch

IMAGES, LABELS = recording.target()


def test_every_kind_of_image_gets_the_prediction_of_the_cli(source_folder, model, tmp_path):
    (folder := tmp_path / "images").mkdir()
    for index, size in enumerate([(16, 16), (40, 23), (90, 200), (31, 64)]):
        image = Image.fromarray(IMAGES[index].permute(1, 2, 0).numpy()).resize(size)
        image.save(folder / f"{index}.{'jpg' if index == 2 else 'png'}")
    run("predict", folder, "run", **{"model.source": source_folder})
    rows = sorted(predictions("run"), key=lambda row: row["path"])
    paths, adapter = sorted(folder.iterdir()), Adapter(model)
    arrays = [np.array(Image.open(path)) for path in paths]
    tensor = torch.from_numpy(arrays[3]).permute(2, 0, 1)
    for images in (
        paths,
        map(Image.open, paths),
        [arrays[0] / 255, arrays[1][None], str(paths[2]), tensor],
        (torch.from_numpy(arrays[0]).permute(2, 0, 1) / 255, *paths[1:3], tensor[None] / 255),
    ):
        prediction = adapter.step(images)
        assert prediction.names == [row["prediction"] for row in rows]
        expected = [float(row["confidence"]) for row in rows]
        assert prediction.probs.amax(dim=1).tolist() == pytest.approx(expected, abs=1e-4)
    for one in (paths[3], arrays[3], tensor, Image.open(paths[3])):
        _, confidence, _ = adapter.predict(one)
        assert confidence.tolist() == pytest.approx(expected[3:], abs=1e-4)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "no images"),
        (None, "got NoneType"),
        ("absent.png", "Cannot read the image absent.png"),
        (np.zeros((3, 16, 16), np.uint8), "channels first"),
        (np.linspace(-2, 2, 768).reshape(16, 16, 3), "-2"),
        (torch.zeros(16, 16, 3), "shape"),
    ],
)
def test_what_is_no_image_is_named(model, images, message):
    with pytest.raises(InputError, match=message):
        Adapter(model).step(images)


def test_adapter_leaves_the_given_model_alone(model):
    before = deepcopy(model.state_dict())
    adapter = Adapter.from_preset("tent", model, in_place=False)
    adapter.step(IMAGES[:8])
    assert same_state(model.state_dict(), before)
    assert all(weight.requires_grad for weight in model.parameters())
    assert not same_state(adapter.model.state_dict(), before)


def test_predictions_in_other_threads_change_no_step(model):
    alone, shared = (Adapter.from_preset("tent", deepcopy(model)) for _ in range(2))
    with ThreadPoolExecutor(3) as pool:

        def interrupt(*_):
            """In the middle of a step's pass, give another thread the time to predict."""
            if torch.is_grad_enabled():
                others.append(pool.submit(shared.predict, IMAGES[:3]))
                wait(others, timeout=0.1)

        others = []
        shared.model.head.register_forward_pre_hook(interrupt)
        torch.testing.assert_close(shared.step(IMAGES[:8]), alone.step(IMAGES[:8]))
        torch.testing.assert_close(others[0].result(), alone.predict(IMAGES[:3]))
        list(pool.map(alone.step, IMAGES.split(8)))
    assert alone.arrivals == alone.normalization.seen == 8 + len(IMAGES)


@pytest.mark.parametrize("preset", ["tent", "gmm_comet"])
def test_inference_mode_and_pickling_change_nothing(source_folder, model, preset):
    plain = Adapter.from_preset(preset, model)
    with torch.inference_mode():
        served = Adapter.from_preset(preset, SourceModel.load(source_folder))
        served.step(IMAGES[:32].clone())
        served.reset()
        served.step(IMAGES[:32] / 255)
    served = pickle.loads(pickle.dumps(served))
    served.step(IMAGES[32:])
    for images in (IMAGES[:32], IMAGES[32:]):
        plain.step(images)
    assert same_state(served.state_dict(), plain.state_dict())
    assert not same_state(served.model.state_dict(), SourceModel.load(source_folder).state_dict())


def test_saving_never_replaces_the_source_model_unasked(model):
    model.save("source")
    adapter = Adapter.from_preset("tent", SourceModel.load("source"))
    adapter.step(IMAGES[:8])
    with pytest.raises(InputError, match="overwrite"):
        adapter.save("source")
    assert same_state(SourceModel.load("source").state_dict(), model.state_dict())
    adapter.save("source", overwrite=True)
    assert same_state(SourceModel.load("source").state_dict(), adapter.model.state_dict())


def test_loaded_folder_says_once_that_it_does_not_adapt(model, caplog):
    Adapter.from_preset("tent", model).save("adapted")
    loaded = Adapter.load("adapted")
    loaded.predict(IMAGES[:2])
    assert not caplog.text
    loaded.step(IMAGES[:2]), loaded.step(IMAGES[:2])
    assert caplog.text.count("leaves the network as it is") == 1


@pytest.mark.parametrize("preset", ADAPTATION_PRESETS)
def test_model_folder_holds_nothing_per_image(preset, tmp_path):
    sizes = set()
    # A few images; many, with one class in a single image; and copies of one image.
    many = torch.cat([(LABELS < 2).nonzero()[:24, 0], (LABELS == 3).nonzero()[0]])
    for rows in (torch.arange(3), many, torch.zeros(12, dtype=torch.long)):
        model, folder = recording.source_model(), tmp_path / str(len(rows))
        model.prototypes, model.feature_covariance = torch.eye(4, 12), torch.eye(12)
        model.feature_mean = torch.zeros(12)
        adapter = Adapter.from_preset(preset, model, num_samples=len(rows))
        batch = Batch(adapter.as_batch(IMAGES[rows]).images, torch.arange(len(rows)), LABELS[rows])
        adapter.survey(adapter.full_dataset_pass([batch]), 0, 0.0)
        features = adapter.adapt(batch, adapter.optimization.optimize).outputs.features
        adapter.save(folder)
        stored = load_file(folder / "model.safetensors")
        sizes.add(sum(values.numel() for values in stored.values()))
        revealing = [features]
        if "mixture" in adapter.memories:
            revealing.append(adapter.memories["mixture"].reduce(features).detach())
            assert adapter.memories["mixture"].mass.sum() == pytest.approx(len(rows))
        for points in revealing:
            for name, values in stored.items():
                if values.shape[-1:] == points.shape[1:] and values.numel():
                    gaps = torch.cdist(values.float().reshape(-1, points.shape[1]), points)
                    assert (gaps / points.norm(dim=1)).min() > 0.02, name
    assert len(sizes) == 1

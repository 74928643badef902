"""A model leaves as the user's own network, or as ONNX."""

import json
import os
from pathlib import Path

import pytest
import timm
import torch
from helpers import load_images
from safetensors.torch import load_file
from test_wrapping import HALVES, NAMES, logits_of, trained

import sfda
from sfda import Adapter, InputError, SourceModel
from sfda.cli import export
from sfda.export import export_onnx, export_weights


def session_of(file):
    import onnxruntime

    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])


def resnet():
    return timm.create_model("test_resnet", num_classes=3)


@pytest.mark.parametrize(
    ("file", "read", "version"), [("mine.pt", torch.load, 2), ("mine.safetensors", load_file, 1)]
)
def test_adapted_weights_load_into_the_original_class(file, read, version, capsys):
    source, images = trained(resnet()), torch.rand(8, 3, 32, 32)
    model = SourceModel.wrap(source, NAMES, image_size=32)
    adapter = Adapter.from_preset("tent", model, lr=0.1, threshold=0.6)
    adapter.step(images)
    adapter.save("model")
    if version == 1:  # It did not say where the head was.
        config = json.loads(Path("model/config.json").read_text()) | {"format": 1}
        del config["architecture"]["split"], config["preprocessing"]["floor_crop"]
        del config["preprocessing"]["bgr"]
        Path("model/config.json").write_text(json.dumps(config))
    export.main("export", ["model", file])
    assert "log(3) is above 0.6" in capsys.readouterr().out

    network, expected = resnet(), adapter.model(images).logits
    network.load_state_dict(read(file))
    torch.testing.assert_close(logits_of(network, images, *HALVES), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits_of(source, images, *HALVES), expected, atol=1e-2)
    for taken, message in {file: "--overwrite", "model/model.safetensors": "own file"}.items():
        with pytest.raises(InputError, match=message):
            export.main("export", ["model", taken])


def test_onnx_answers_as_the_adapted_model_and_is_the_size_of_its_weights(model, target_images):
    images = load_images(target_images)[0]
    adapter = Adapter.from_preset("tent", model, threshold=0.6)
    adapter.step(images)
    adapter.save("model")
    export.main("export", ["model"])
    session, answer = session_of("model/model.onnx"), adapter.predict(images)
    found = [torch.tensor(part) for part in session.run(None, {"images": (images / 255).numpy()})]
    assert 0 < (answer.labels == 4).sum() < 53
    expected = [*adapter.model(images)[:2], answer.labels, answer.confidence, answer.unknown_score]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    names = session.get_modelmeta().custom_metadata_map["class_names"]
    assert json.loads(names) == model.class_names
    content = Path("model/model.onnx").read_bytes()
    assert os.fsencode(Path(sfda.__file__).parent) not in content
    assert len(content) < 1.05 * sum(weight.nbytes for weight in model.parameters())


def test_export_says_that_it_leaves_a_mixtures_decision_out(model):
    adapter = Adapter.from_preset("gmm", model)
    for exported in (export_onnx(adapter, "model.onnx"), export_weights(adapter, "mine.pt")):
        assert "unknown decision of GMMPredictor" in exported.left_out[-1]
    outputs = session_of("model.onnx").get_outputs()
    assert [output.name for output in outputs] == ["logits", "features"]

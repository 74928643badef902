import argparse
import json
import zipfile
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision.models as tv
from helpers import SOURCE_CLASSES, load_images, predictions, run, same_state, write_images
from PIL import Image
from safetensors.torch import save_file
from test_wrapping import HALVES, IMAGENET, NAMES, logits_of, pooled, trained

from sfda import InputError, SourceModel
from sfda.cli import import_model as import_command
from sfda.export import export_weights
from sfda.models import import_model
from sfda.models.class_orders import class_order
from sfda.models.network_state import network_state


class Planted:
    """Unpickled the usual way, it writes a file."""

    def __reduce__(self):
        return open, ("ran", "w")


class Settings(dict):
    """Like the EasyDict of many a training script."""


def beside(weights):
    others = {"log": defaultdict(list, loss=[1.0]), "last": deque([1]), "x": Planted()}
    return Settings(net=weights, scores=np.arange(3.0), best=np.float32(1), **others)


def averaged(weights):
    """As timm saves them: the last weights, and the averaged ones that it takes."""
    last = {key: tensor + 1 for key, tensor in weights.items()}
    ema = prefixed("module.", weights) | {"n_averaged": torch.tensor(5)}
    return {"state_dict": last, "model_ema": ema, "optimizer": {"state": {0: {"m": torch.ones(1)}}}}


def prefixed(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


@pytest.fixture(scope="module")
def network():
    return trained(timm.create_model("test_resnet", num_classes=3))


FILES = {
    "plain.pt": torch.save,
    "old.pt": lambda w, file: torch.save(w, file, _use_new_zipfile_serialization=False),
    "model.safetensors": save_file,
    "parallel.pth": lambda w, file: torch.save({"model": prefixed("module.", w), "step": 3}, file),
    "containers.pt": lambda w, file: torch.save(beside(w), file),
    "old containers.pt": lambda w, file: torch.save(
        beside(w), file, _use_new_zipfile_serialization=False
    ),
    "averaged.pth.tar": lambda w, file: torch.save(averaged(w), file),
    "inner.pt": lambda w, file: torch.save({k.replace(".", ".module.", 1): w[k] for k in w}, file),
    "nested.pt": lambda w, file: torch.save({"models": {"cnn": w}, "rng": torch.ones(2)}, file),
    "auxiliary.pt": lambda w, file: torch.save(w | {"aux_head.weight": torch.ones(9, 2)}, file),
    "lightning.ckpt": lambda w, file: torch.save(
        {
            "state_dict": prefixed("net._orig_mod.", w) | {"criterion.weight": torch.ones(3)},
            "hyper_parameters": {"args": argparse.Namespace(root=Path("a")), "x": Planted()},
            "best": np.float64(0.5),
        },
        file,
    ),
}


@pytest.mark.parametrize("file", FILES)
def test_weights_in_any_file_give_the_networks_logits(network, file):
    FILES[file](network.state_dict(), file)
    model, images = (
        import_model(file, "test_resnet", NAMES, image_size=32),
        torch.rand(2, 3, 32, 32),
    )
    expected = logits_of(network, images, *HALVES)
    torch.testing.assert_close(model(images).logits, expected, atol=1e-4, rtol=1e-4)
    assert not Path("ran").exists()


def test_one_of_several_networks_must_be_chosen():
    student, teacher, images = pooled(), pooled(), torch.rand(2, 3, 8, 8)
    both = prefixed("student.", student.state_dict()) | prefixed("teacher.", teacher.state_dict())
    torch.save({"state_dict": both}, "two.ckpt")
    with pytest.raises(InputError, match=r"student, teacher. Choose one, as in two.ckpt#teacher"):
        import_model("two.ckpt", student, NAMES)
    model = import_model("two.ckpt#teacher", student, NAMES)
    torch.testing.assert_close(model(images).logits, logits_of(teacher, images))
    assert not torch.equal(student[0].weight, teacher[0].weight)

    torch.save({"model": teacher.state_dict(), "model_ema": student.state_dict()}, "top.pt")
    for choice, network in {"": student, "#model_ema": student, "#model": teacher}.items():
        model = import_model(f"top.pt{choice}", pooled(), NAMES)
        torch.testing.assert_close(model(images).logits, logits_of(network, images))


@pytest.mark.parametrize("auxiliary", ["missing", pytest.param("stale", marks=pytest.mark.slow)])
def test_fine_tuned_googlenet_reloads_and_exports_as_it_was(auxiliary):
    options = {"transform_input": True, "init_weights": False, "aux_logits": auxiliary == "stale"}
    network, images = tv.googlenet(**options).eval(), torch.rand(2, 3, 32, 32)
    network.fc = torch.nn.Linear(1024, 3)
    torch.nn.init.normal_(network.conv1.conv.weight, std=1e6)  # Untrained layers fade the signal.
    torch.save(network.state_dict(), "w.pt")
    import_model("w.pt", "torchvision:googlenet", NAMES, image_size=32).save("model")
    model = SourceModel.load("model")
    expected = logits_of(network, images, *IMAGENET)
    torch.testing.assert_close(model(images).logits, expected, atol=1e-3, rtol=1e-3)
    assert same_state(network_state(model).weights, network.state_dict())
    network.transform_input = False
    assert not torch.allclose(expected, logits_of(network, images, *IMAGENET), rtol=1e-2)


def test_small_cnn_comes_back_from_its_own_weights(source_folder, model):
    images = torch.rand(2, 3, 16, 16)
    export_weights(model, "mine.pt")
    for file in ("mine.pt", source_folder / "model.safetensors"):
        again = import_model(file, "small_cnn", SOURCE_CLASSES, image_size=16)
        assert torch.equal(again(images).logits, model(images).logits)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("w.pt", {"network": None}, "Also give their network"),
        ("w.pt", {"class_names": None}, "Also give their network"),
        ("w.pt", {"class_names": ["a", "b"]}, r"another shape: fc.weight \[3, 96\] for \[2, 96\]"),
        ("w.pt", {"network": "test_vit"}, "missing: cls_token"),
        ("w.pt", {"network": "resnet19"}, "Unknown network 'resnet19'"),
        ("w.pt", {"network": "no_file.Net"}, "Cannot make the network"),
        ("whole.pt", {}, "state_dict"),
        ("short.pt", {}, "damaged"),
        ("script.pt", {}, "is a TorchScript program"),
        ("w.pt#teacher", {}, "no such network under 'teacher'"),
        ("w.pt", {"classes": ["ant", "cow"]}, "no class cow"),
        ("torchvision:resnet18", {}, "give it as `network`"),
        ("runs/typo/model", {}, "does not exist"),
    ],
)
def test_weights_that_do_not_fit_are_refused(network, source, options, message):
    torch.save(network.state_dict(), "w.pt")
    torch.save(pooled(), "whole.pt")
    with zipfile.ZipFile("script.pt", "w") as archive:  # As torch.jit.save laid it out.
        for name in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            archive.writestr(f"script/{name}", "")
    Path("short.pt").write_bytes(Path("w.pt").read_bytes()[:5000])
    with pytest.raises(InputError, match=message):
        import_model(source, **{"network": "test_resnet", "class_names": NAMES} | options)


@pytest.fixture(scope="module")
def research():
    """The three state dicts of the research code, images, and their logits by its equations."""
    resnet, images = trained(tv.resnet18()).eval(), torch.rand(2, 3, 32, 32)
    resnet.fc = torch.nn.Identity()
    shapes = {"bottleneck.weight": (8, 512), "bottleneck.bias": (8,)}
    shapes |= {f"bn.{name}": (8,) for name in ("weight", "bias", "running_mean", "running_var")}
    neck = {key: torch.rand(shape) + 0.1 for key, shape in shapes.items()}
    neck["bottleneck.weight"] = torch.randn(8, 512) / 20
    g, v, bias = torch.rand(20, 1), torch.randn(20, 8), torch.randn(20)
    hidden = F.linear(logits_of(resnet, images, *IMAGENET), *list(neck.values())[:2])
    standard = (hidden - neck["bn.running_mean"]) / (neck["bn.running_var"] + 1e-5).sqrt()
    features = standard * neck["bn.weight"] + neck["bn.bias"]
    logits = features @ (g * v / v.norm(dim=1, keepdim=True)).T + bias
    head = {"fc.weight_g": g, "fc.weight_v": v, "fc.bias": bias}
    return (resnet.state_dict(), neck, head), images, logits


@pytest.mark.parametrize("layout", ["shot", "glc", "comet"])
def test_research_checkpoint_gives_the_logits_of_its_equations(research, layout):
    parts, images, logits = research
    prototypes = torch.randn(20, 8) if layout == "comet" else None
    if layout == "shot":
        Path(layout).mkdir()
        for letter, part in zip("FBC", parts, strict=True):
            torch.save(part, f"shot/source_{letter}.pt")
    elif layout == "glc":
        starts = ("backbone_layer.", "feat_embed_layer.", "class_layer.")
        state = {s + k: v for s, part in zip(starts, parts, strict=True) for k, v in part.items()}
        torch.save({"epoch": 49, "model_state_dict": state}, layout)
    else:
        keys = [f"{name}_state_dict" for name in ("backbone", "feature_extractor", "classifier")]
        torch.save(dict(zip(keys, parts, strict=True), class_prototypes=prototypes), layout)
    with pytest.raises(InputError, match="does not name its 20 classes"):
        import_model(layout)
    import_command.main("import", [layout, "model", "--class_names=office31", "--image_size=32"])
    model = SourceModel.load("model")
    torch.testing.assert_close(model(images).logits, logits, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(model.prototypes, prototypes)
    assert (model.preprocessing.image_size, model.preprocessing.margin) == (32, 0)
    plain = tv.resnet18(num_classes=20)
    plain.load_state_dict(network_state(model).weights)
    torch.testing.assert_close(logits_of(plain, images, *IMAGENET), logits, atol=1e-3, rtol=1e-3)
    assert model.class_names[1::9] == ["bike", "bike_helmet", "paper_notebook"]
    with pytest.raises(InputError, match="--overwrite"):
        import_command.main("import", [layout, "model"])


def test_standard_orders_differ_as_the_code_bases_do():
    def moved(name):
        order = class_order(name)
        return len(order), sum(a != b for a, b in zip(order, sorted(set(order)), strict=True))

    assert moved("office31") == (31, 21)
    assert moved("office_home_shot") == (65, 6)
    assert moved("domainnet126") == (126, 117)
    for name, count in {"office31_sorted": 31, "office_home": 65, "domainnet": 345}.items():
        assert moved(name) == (count, 0)
    assert [moved(name) for name in ("visda", "cifar100")] == [(12, 0), (100, 0)]
    assert len(set(class_order("imagenet_words"))) == len(class_order("imagenet")) == 1000


def test_hub_model_brings_its_class_names(network, monkeypatch):
    def fetch(name, pretrained):
        assert (name, pretrained) == ("hf-hub:someone/insects", True)
        monkeypatch.undo()
        network.pretrained_cfg["label_names"] = {"2": "cat", "0": "ant", "1": "bee"}
        return network

    monkeypatch.setattr(timm, "create_model", fetch)
    model = import_model("hf-hub:someone/insects", image_size=32)
    assert (model.class_names, model.architecture.backbone) == (NAMES, "test_resnet.r160_in1k")


@pytest.mark.parametrize("family", ["ResNet", "ViT"])
def test_folder_of_transformers_brings_its_names_and_preprocessing(family):
    import transformers as hf

    labels = {"id2label": dict(enumerate(NAMES))}
    if family == "ResNet":
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **labels)
        processor = hf.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875)
    else:
        small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = hf.ViTConfig(image_size=32, intermediate_size=8, **small, **labels)
        processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    network = trained(getattr(hf, f"{family}ForImageClassification")(config)).eval()
    network.save_pretrained("theirs")
    processor.save_pretrained("theirs")
    import_command.main("import", ["theirs", "model"])
    model, image = SourceModel.load("model"), torch.randint(256, (3, 36, 43), dtype=torch.uint8)
    expected = network(**processor(image, return_tensors="pt")).logits
    assert model.class_names == NAMES
    torch.testing.assert_close(model(image[None]).logits, expected, atol=1e-4, rtol=1e-4)
    assert same_state(network_state(model).weights, network.state_dict())

    network.base_model.save_pretrained("theirs")
    with pytest.raises(InputError, match="no trained classifier: it lacks classifier"):
        import_model("theirs")


def test_own_network_goes_from_weights_to_an_adapted_model_in_one_command(target_images):
    Path("classes.txt").write_text("\r\n".join(SOURCE_CLASSES))
    torch.save(four_classes().state_dict(), "w.pt")
    own = {"model.network": "test_importing.four_classes", "model.threshold": 1}
    weights = {"model.source": "w.pt", "model.class_names": "classes.txt"}
    weights |= {"model.mean": [0.4, 0.5, 0.6], "model.std": 0.2}
    run("predict", target_images, "source", **own, **weights)
    logits = logits_of(four_classes(), load_images(target_images)[0] / 255, [0.4, 0.5, 0.6], 0.2)
    confidences = [float(row["confidence"]) for row in predictions("source")]
    assert confidences == pytest.approx(logits.softmax(dim=1).amax(dim=1).tolist(), abs=1e-5)

    fitted = run("fit", target_images, "adapted", "tent", **own, **weights)
    assert fitted["updates"] == {"made": 4}
    stored = json.loads(Path("adapted/model/config.json").read_text())
    assert stored["preprocessing"]["mean"] == [0.4, 0.5, 0.6]

    mixed, again = write_images(Path("mixed"), ["ant"], 2, False), {"model.source": "adapted/model"}
    Image.new("RGB", (20, 30)).save(mixed / "ant/other.png")
    with pytest.raises(InputError, match=r"other\.png differs in size.*--model\.image_size"):
        run("predict", mixed, "mixed_run", **own, **again)
    assert run("test", mixed, "sized", **own, **again, **{"model.image_size": 16})["n_samples"] == 3


def four_classes():
    torch.manual_seed(0)
    return pooled(torch.nn.Linear(6, 4))

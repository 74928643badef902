"""The default method as a whole: its reservoir and guide, labels, and the model that it leaves."""

import json
import zipfile
from pathlib import Path

import pytest
import recording
import timm
import torch
from helpers import load_images, predictions, run
from safetensors.torch import load_file

from sfda import Adapter, InputError, SourceModel
from sfda._utils.randomness import SampleRng
from sfda.export import export_weights
from sfda.memory import Reservoir
from sfda.predictors import EntropyPredictor, MatchedEntropyPredictor
from sfda.pseudo_labelers import PropagatedLabeler
from sfda.testing import prepared
from sfda.types import Batch, Outputs, PseudoLabels

IMAGES, LABELS = recording.generate([0, 1, 3, 4], 256, shifted=True)
KNOWN = LABELS < 4


def share(mask):
    return mask.float().mean().item()


def auto(model=None, **options):
    return Adapter.from_preset("auto", model or recording.source_model(), **options)


def stream(adapter, images, batch_size=64):
    return torch.cat([adapter.step(batch).labels for batch in images.split(batch_size)])


@pytest.mark.parametrize("batch_size", [1, 64])
def test_auto_beats_the_unadapted_model_and_leaves_it_as_it_is(batch_size):
    images, labels, adapter = IMAGES[KNOWN][:96], LABELS[KNOWN][:96], auto()
    before = recording.source_model()(images).logits
    assert share(stream(adapter, images, batch_size) == labels) > 0.1 + share(
        before.argmax(dim=1) == labels
    )
    assert torch.equal(adapter.model(images).logits, before)


@pytest.mark.parametrize("unknown_share", [0, 0.25, 1])
def test_a_stated_share_is_rejected(unknown_share):
    images = torch.rand(192, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    adapter = auto(unknown_share=unknown_share)
    stream(adapter, images)
    assert share(adapter.predict(images).labels == 4) == pytest.approx(unknown_share, abs=0.08)


def test_other_predictors_take_a_share_of_zero_alone(model):
    assert Adapter(model, unknown_share=0).predictor.threshold == 1
    with pytest.raises(InputError, match="no unknown_share but 0"):
        Adapter(model, unknown_share=0.1)
    with pytest.raises(InputError, match="not both"):
        auto(unknown_share=0.1, threshold=0.5)


def test_reservoir_keeps_each_part_of_the_stream_and_every_label():
    def outputs(ids):
        rows = ids[:, None].float().expand(-1, 2)
        return Outputs(rows, rows, rows[:, :1].expand(-1, 128), ids, SampleRng(0, 0, ids))

    kept = []
    for batch_size in (8, 500):
        reservoir = prepared(Reservoir(400, target_statistics=False))
        reservoir.learn(outputs(torch.tensor([5000, 5001])), torch.tensor([1, 0]))
        for ids in torch.arange(2000).split(batch_size):
            reservoir.observe(outputs(ids))
        reservoir.learn(outputs(ids[:0]), ids[:0])  # Those that still wait join.
        kept.append(reservoir.samples.logits[:, 0, 0])
        assert reservoir.samples.labels[:3].tolist() == [1, 0, -1]
    assert kept[0][:2].tolist() == [5000, 5001]
    assert torch.equal(*kept)
    assert len(kept[0].unique()) == 400
    assert kept[1].histc(4, 0, 2000).tolist() == pytest.approx([100] * 4, abs=25)


def test_a_long_stream_is_solved_only_as_often_as_its_sample_changes():
    reservoir, editions = prepared(Reservoir(400, target_statistics=False)), []
    for ids in torch.arange(12800).split(16):
        rows = torch.zeros(16, 2)
        reservoir.observe(Outputs(rows, rows, torch.zeros(16, 128), ids, SampleRng(0, 0, ids)))
        editions.append(reservoir.edition)
    assert len(set(editions[400:])) == pytest.approx(6400 / 8 / 80, abs=2)


def test_memory_does_not_grow_with_the_classes():
    sizes = [
        sum(values.numel() for values in prepared(Reservoir(), classes).buffers())
        for classes in (1000, 21000)
    ]
    assert sizes[0] == sizes[1]


def test_a_guide_is_recorded_and_stays_out_of_every_file(
    guide_folder, source_folder, target_images
):
    options = {"model.source": source_folder, "report": False}
    assert run("fit", target_images, "plain", **options)["guide"] is None  # Too small an input.
    options |= {"model.guide": guide_folder}
    assert run("fit", target_images, "guided", **options)["guide"] == str(guide_folder)
    assert predictions("guided") != predictions("plain")
    assert not [key for key in torch.load("guided/state.pt")["state"] if "memories.guide" in key]
    sizes = {len(load_file(f"{name}/model/model.safetensors")) for name in ("plain", "guided")}
    assert len(sizes) == 1


def test_a_guided_stream_carries_on_from_its_state(guide_folder):
    first, second = auto(guide=guide_folder), auto(guide=guide_folder)
    stream(first, IMAGES[:100], batch_size=50), first.step(IMAGES[100:103])
    first.save_state("state.pt"), second.load_state("state.pt")
    assert first.memories["reservoir"].waiting == 3
    torch.testing.assert_close(second.step(IMAGES[103:160]), first.step(IMAGES[103:160]))


def test_a_guide_with_other_patches_gets_a_size_that_they_divide(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **rest: create(name, **rest))
    assert auto(guide="test_vit").step(IMAGES[:4]).labels.shape == (4,)


@pytest.mark.parametrize("guide", ["no_such_network", "weights.pt"])
def test_a_guide_that_cannot_be_had_names_the_ways_out(guide):
    Path("weights.pt").write_text("not weights")
    with pytest.raises(InputError, match=r"another timm name.* a file .* null") as error:
        auto(guide=guide)
    assert "\n" not in str(error.value)


def test_the_model_folder_keeps_the_gain_in_a_plain_network():
    adapter, images, labels = auto(unknown_share=0), IMAGES[KNOWN], LABELS[KNOWN]
    stream(adapter, images[:128])
    adapter.save("model")
    plain = Adapter.load("model", network=recording.network())
    assert (type(plain.predictor), plain.predictor.threshold) == (EntropyPredictor, 1)
    before = share(adapter.model(images[128:]).logits.argmax(dim=1) == labels[128:])
    assert share(plain.predict(images[128:]).labels == labels[128:]) > before + 0.1
    assert torch.equal(plain.model.head.weight[2], adapter.model.head.weight[2])  # It was absent.
    export_weights(adapter, "mine.pt")
    (network := recording.network().eval()).load_state_dict(torch.load("mine.pt"))
    torch.testing.assert_close(network(images / 255), plain.model(images).logits)


def test_a_few_images_leave_no_trace_in_the_model_folder():
    adapter = auto()
    adapter.step(IMAGES[:6].repeat(20, 1, 1, 1))
    adapter.save("model")
    saved = SourceModel.load("model", recording.network())
    assert saved.fingerprint() == recording.source_model().fingerprint()


def test_labels_teach_a_new_class_that_the_model_folder_keeps():
    with pytest.raises(InputError, match=r"with_new_classes\(\['e'\]\)"):
        auto().teach(IMAGES[:1], ["e"])
    with pytest.raises(InputError, match="does not learn from labels"):
        Adapter(recording.source_model()).teach(IMAGES[:1], ["a"])
    adapter = auto(recording.source_model().with_new_classes(["e"]), unknown_share=0)
    images = torch.where(KNOWN[:, None, None, None], IMAGES, IMAGES // 4)  # The new class is dark.
    adapter.teach(images[:24], ["abcde"[label] for label in LABELS[:24]])
    assert share((stream(adapter, images[24:]) == 4) == ~KNOWN[24:]) > 0.95
    adapter.save("model")
    names = Adapter.load("model", network=recording.network()).predict(images[~KNOWN]).names
    assert names.count("e") > 0.8 * len(names)


def test_what_version_0_1_stored_opens_with_its_samples(caplog):
    zipfile.ZipFile(recording.FOLDER / "auto.zip").extractall()
    stored = load_file("model/model.safetensors")["memories.reservoir.embeddings"]
    score = json.loads(Path("score.json").read_text())
    opened = Adapter.load("model", network=recording.network())
    assert "holds embeddings of target images" in caplog.text
    carried = auto(memories={"reservoir": Reservoir(96)})
    carried.load_state("state.pt")
    assert carried.model.fingerprint() == recording.source_model().fingerprint()
    for adapter in (opened, carried):
        assert torch.equal(adapter.memories["reservoir"].samples.embeddings[:, -1], stored)
    assert share(opened.predict(IMAGES).labels == LABELS) >= score - 0.01
    opened.save("clean")
    assert all(key.startswith("model.") for key in load_file("clean/model.safetensors"))


def test_a_folder_of_version_0_1_rejects_by_its_stored_threshold():
    zipfile.ZipFile(recording.FOLDER / "auto.zip").extractall()
    config, rejected = Path("model/config.json").read_text(), []
    for threshold in ("0.05", "0.38", "1.0"):
        Path("model/config.json").write_text(config.replace("0.38", threshold))
        opened = Adapter.load("model", network=recording.network())
        rejected.append(share(opened.predict(IMAGES).labels == opened.model.num_classes))
    assert rejected[0] > rejected[1] > rejected[2] == 0


def test_the_matched_entropy_rejects_as_many_as_the_latest_labels_did():
    predictor = prepared(MatchedEntropyPredictor(horizon=64))
    outputs = Outputs.of(torch.linspace(0, 6, 200)[:, None] * torch.tensor([1.0, 0.0]))
    assert share(predictor(outputs).labels == 2) == 0
    for unknown in (180, 0, 60):
        labels = 2 * (torch.randperm(200) < unknown)
        for _ in range(4):
            predictor.observe_labels(outputs, PseudoLabels(labels, torch.ones(200)))
        rejected = (found := predictor(outputs).labels) == 2
        assert share(rejected) == pytest.approx(unknown / 200, abs=0.02)
        assert rejected[: rejected.sum()].all()  # The first have the highest entropies.
        assert torch.equal(predictor.for_model_folder(None)[1](outputs).labels, found)


def test_distil_keeps_its_labels_and_then_runs_no_frozen_network(
    model, target_images, guide_folder
):
    class Forgetful(PropagatedLabeler):
        def remembers(self, rng):
            return False

    images, runs = load_images(target_images)[0], []
    for labeler in (PropagatedLabeler(), Forgetful()):
        options = {"pseudo_labeler": labeler, "guide": guide_folder, "num_samples": len(images)}
        adapter = Adapter.from_preset("distil", model, **options)
        batches = [Batch(images[ids], ids) for ids in torch.arange(len(images)).split(32)]
        adapter.survey(adapter.full_dataset_pass(batches), 0, 0)
        optimize = adapter.optimization.optimize
        steps = [adapter.adapt(batch, optimize, epoch) for epoch in range(3) for batch in batches]
        runs.append(([len(step.outputs.views) for step in steps], adapter.model.state_dict()))
        adapter.teach(images[:2], ["unknown"] * 2)
        assert adapter.adapt(batches[0], optimize, 3).outputs.views
    assert [counts for counts, _ in runs] == [[4, 4, 4, 4, 0, 0], [4] * 6]
    torch.testing.assert_close(runs[0][1], runs[1][1], rtol=0, atol=0)


def test_a_run_goes_on_when_the_guide_is_no_longer_its_witness(fit, guide_folder):
    options = {"model.guide": guide_folder, "trainer.max_epochs": 3, "report": True}
    assert "neighbour_agreement" in fit("run", "distil", **options)["health"]

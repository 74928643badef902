"""Class names as evidence, through a vision-language guide."""

from pathlib import Path

import pytest
import recording
import torch
import torch.nn.functional as F
import transformers
from helpers import load_images, run
from test_propagation import clusters, predict, samples_of, share, solve
from tokenizers import Tokenizer, models, pre_tokenizers

from sfda import Adapter, InputError, SourceModel
from sfda.cli.summary import print_summary

IMAGES, _ = recording.generate([0, 1, 3], 48, shifted=True)


@pytest.fixture
def siglip(tmp_path):
    """A tiny untrained model in a folder."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1}
    text = sizes | {"vocab_size": 8, "max_position_embeddings": 8, "pad_token_id": 0}
    text |= {"bos_token_id": None, "eos_token_id": 0}
    config = transformers.SiglipConfig(text_config=text, vision_config=sizes | {"image_size": 144})
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate("?abcd")}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for part in (
        transformers.SiglipModel(config),
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?"),
        transformers.SiglipImageProcessor(),
    ):
        part.save_pretrained(tmp_path / "siglip")
    return tmp_path / "siglip"


def with_names(logits, embeddings, zero_shot):
    samples = samples_of([logits, zero_shot], embeddings, embeddings)
    return samples._replace(embeddings=samples.embeddings[:, :1])


def test_the_guides_logits_are_the_librarys_own_zero_shot_ones(siglip):
    adapter = Adapter.from_preset("auto", recording.source_model(), guide=siglip)
    images = torch.rand(4, 3, 144, 144)
    network = transformers.SiglipModel.from_pretrained(siglip)
    tokens = transformers.AutoTokenizer.from_pretrained(siglip)(
        [f"a photo of a {name}." for name in "abcd"], padding="max_length", max_length=8
    )
    with torch.no_grad():
        found = network(torch.tensor(tokens.input_ids), 2 * images - 1)
    ours = adapter.memories["guide"].network(images).logits
    expected = found.logits_per_image - network.logit_bias
    torch.testing.assert_close(ours, expected, atol=0.02, rtol=0)  # It may run in bfloat16.
    assert expected.std() > 0.06


def test_a_stream_with_names_carries_on_and_leaves_a_plain_model(siglip):
    first, second = (
        Adapter.from_preset("auto", recording.source_model(), guide=siglip) for _ in range(2)
    )
    first.step(IMAGES[:40])
    first.save_state("state.pt"), second.load_state("state.pt"), first.save("model")
    torch.testing.assert_close(second.step(IMAGES[40:]), first.step(IMAGES[40:]))
    assert Adapter.load("model", network=recording.network()).guide is None


def test_a_run_shows_zero_shot_beside_its_own_score(siglip, source_folder, target_images, capsys):
    options = {"model.source": source_folder, "model.guide": siglip, "report": True}
    results = run("fit", target_images, "named", **options)
    images, labels = load_images(target_images)
    adapter = Adapter.from_preset("auto", SourceModel.load(source_folder), guide=siglip)
    named = adapter.memories["guide"].network(images).logits.argmax(dim=1)
    expected = share((named == labels)[labels < 4])
    assert results["zero_shot_metrics"]["argmax_accuracy"] == pytest.approx(expected)
    assert expected != results["metrics"]["argmax_accuracy"]
    print_summary(results, "named")
    assert "Zero-shot" in capsys.readouterr().out
    assert f"Zero-shot {100 * expected:.1f}" in Path("named/report.html").read_text("utf-8")


def test_another_transformers_model_is_no_guide(tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    with pytest.raises(InputError, match="no SigLIP model"):
        Adapter.from_preset("auto", recording.source_model(), guide=tmp_path / "vit")


def test_names_that_the_stream_bears_out_mend_a_class_that_the_model_gets_wrong():
    logits, embeddings, labels = clusters([0, 1, 2, 3], lead=4)
    logits[labels == 3] = logits[labels == 3].roll(1, dims=1)
    assert share(predict(samples_of([logits], embeddings, embeddings)) == labels) < 0.8
    zero_shot = 8 * F.one_hot(labels, 6) + torch.randn(300, 6)
    assert share(predict(with_names(logits, embeddings, zero_shot)) == labels) > 0.95


def test_names_that_mean_nothing_are_not_trusted_however_sure():
    logits, embeddings, labels = clusters([0, 1, 2, 3], lead=4)
    samples = with_names(logits, embeddings, 8.0 * F.one_hot((labels + 1) % 4, 6))
    assert solve(samples).neighbourhood.view_weights[-1] < 0.01
    assert share(predict(samples) == labels) > 0.95


def test_a_cluster_that_no_name_fits_is_more_likely_unknown():
    logits, embeddings, labels = clusters([0, 1, 2, 3], lead=4)
    zero_shot = 8 * F.one_hot(labels, 6) + torch.randn(300, 6)
    fitting, unfitting = (
        solve(with_names(logits, embeddings, x)).of_nodes[1].logit()
        for x in (zero_shot, zero_shot - 8 * (labels == 3)[:, None])
    )
    assert (unfitting - fitting)[labels == 3].min() > 1.5
    assert (unfitting - fitting)[labels != 3].abs().max() < 0.1

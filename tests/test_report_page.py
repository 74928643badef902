"""report.html: what it shows, and that it is self-contained."""

import base64
import csv
import io
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from helpers import command_line, load_images, predictions, run, write_images
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix
from test_resume import SignalAfter, attempt

from sfda import SourceModel
from sfda.cli.run import Run
from sfda.cli.summary import print_summary
from sfda.models import Architecture
from sfda.reporting.breakdown import Breakdown
from sfda.reporting.report import charts
from sfda.reporting.report.features import principal_plane, turned_towards

ODD_NAMES = ["<b>x</b>", "=1+1", '"><script>alert(1)</script>', "{{ 7 * 7 }}"]


class Page(HTMLParser):
    def __init__(self, run_dir):
        super().__init__()
        self.elements, self.texts = [], []
        self.source = (Path(run_dir) / "report.html").read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]

    @property
    def charts(self):
        return {div["aria-label"] for div in self.all("div") if "aria-label" in div}


@pytest.fixture(scope="module")
def fitted(source_folder, target_images, tmp_path_factory):
    options = {"model.source": source_folder, "model.lr": 0.01, "model.threshold": 0.7}
    fitted = Run(
        "fit", command_line(target_images, tmp_path_factory.mktemp("f"), "comet", **options)
    )
    return fitted, fitted.execute()


def test_page_shows_the_scores_and_needs_nothing_else(fitted):
    page, results = Page(fitted[0].folder.path), fitted[1]
    for name in ("h_score", "accuracy"):
        assert f"{100 * results['metrics'][name]:.1f}" in page.texts
        assert f"from {100 * results['source_metrics'][name]:.1f} unadapted" in page.texts
    features = {"Features of the source model", "Features after adaptation"}
    assert page.charts >= {"H-score", "Loss terms", "Pseudo-labels", "Weight drift", *features}
    addresses = [a[key] for _, a in page.elements for key in ("src", "href") if key in a]
    assert all(address.startswith("data:image/jpeg;") for address in addresses)
    plain = re.sub(r'"data:.*?"|xmlns(:xlink)?=".*?"', "", page.source)
    assert not re.search(r'<script|url\((?!#)|href="(?!#)|@import|https?:|\bnan\b', plain)

    first = page.all("img")[0]
    shown = Image.open(io.BytesIO(base64.b64decode(first["src"].partition(",")[2])))
    pair = [np.asarray(image.convert("L"), float) for image in (shown, Image.open(first["alt"]))]
    assert np.abs(pair[0] - pair[1]).mean() < 8


def test_breakdown_agrees_with_predictions_csv(fitted):
    writer = fitted[0].writer
    breakdown, rows = (
        Breakdown(writer.record, writer.loader.images),
        predictions(writer.folder.path),
    )
    truths = [Path(row["path"]).parent.name.replace("eel", "unknown") for row in rows]
    names = breakdown.names
    matrix = confusion_matrix(truths, [row["prediction"] for row in rows], labels=names)
    cells = {(names[i], names[j], n) for (i, j), n in np.ndenumerate(matrix) if n}
    assert set(breakdown.confusions()) == cells
    scores = np.array([float(row["unknown_score"]) for row in rows])
    new = np.histogram(scores[np.array(truths) == "unknown"], 25, (0, 1))[0]
    assert breakdown.histograms()["new classes"] == new.tolist()

    ranked = sorted(rows, key=lambda row: float(row["unknown_score"]))
    known = [row for row in ranked if row["prediction"] != "unknown"]
    assert 6 <= len(known) <= 47
    gallery = {title: [e.path for e in row] for title, row in breakdown.gallery().items()}
    paths = [row["path"] for row in ranked]
    assert gallery["Surest unknown"] == paths[len(known) :][::-1][:12]
    assert gallery["Most doubtful"] == paths[len(known) - 6 : len(known) + 6]
    best = {row["prediction"]: row["path"] for row in reversed(known)}
    assert set(gallery["Surest known"][: len(best)]) == set(best.values())


@pytest.mark.parametrize("epochs", [1, 2])
def test_features_are_those_of_the_source_and_survive_a_resume(
    epochs, source_folder, target_images, model
):
    options = {"model.source": source_folder, "model.lr": 0.01, "trainer.max_epochs": epochs}
    args = command_line(target_images, "run", "comet", **options)
    assert attempt([*args, f"--report={epochs > 1}"], SignalAfter(2)) == 143
    resumed = Run("fit", args)
    resumed.execute()
    images, paths = load_images(target_images)[0], resumed.writer.loader.images.paths
    images = images[[sorted(paths).index(path) for path in paths]]
    before, after = (resumed.writer.features.tables[name][:-1] for name in ("before", "after"))
    torch.testing.assert_close(before, model(images).features, atol=1e-4, rtol=1e-4)
    assert (after - before).abs().max() > 0.01
    if epochs > 1:
        final = SourceModel.load("run/model")(images).features
        torch.testing.assert_close(after, final, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [2, 345])
def test_odd_names_stay_text(count, tmp_path):
    names = [*ODD_NAMES, *map(str, range(count))][:count]
    SourceModel.create(Architecture("small_cnn"), names, 8).save("model")
    folder = write_images(tmp_path, ["<i>"], 40, shifted=False, size=8) / "<i>"
    with open("images.csv", "w", newline="") as file:
        rows = zip(sorted(folder.iterdir()), names * 40, strict=False)
        csv.writer(file).writerows([("path", "label"), *rows])
    run("test", "images.csv", "<u>", **{"model.source": "model", "model.threshold": 1})
    page = Page("<u>")
    assert {"<u>", *names[:40]} <= set(page.texts)
    assert not {"b", "u", "script"} & {tag for tag, _ in page.elements}
    assert all("/<i>/" in image["alt"] for image in page.all("img"))
    assert ("Confusion matrix" in page.texts) == (count == 2)
    assert len(page.source) < 300_000


def test_page_without_labels_and_of_one_image(source_folder, tmp_path):
    flat = write_images(tmp_path, ["eel"], 1, shifted=True) / "eel"
    run("predict", flat, "run", **{"model.source": source_folder})
    page = Page("run")
    assert {"Rejected as unknown", "Most doubtful", "Collapse alarm"} <= set(page.texts)
    assert page.charts == {"Unknown scores", "Classes in use", "Predictions", "Images per second"}


def test_page_of_a_run_that_diverged_shows_the_alarm(source_folder, target_images):
    options = {"model.source": source_folder, "model.loss": {"ce": "CrossEntropyLoss"}}
    results = run(
        "fit",
        target_images,
        "run",
        "source_only",
        **options,
        **{"model.lr": 1e30, "model.max_step": None},
    )
    page = Page("run")
    assert any(results["health"]["alarm"] in text for text in page.texts)
    assert "3 batches gave numbers that were not finite, and made no update." in page.texts


def test_images_that_have_gone_cost_only_their_thumbnails(source_folder, target_images):
    class Remove(lightning.Callback):
        def on_train_epoch_end(self, *_):
            shutil.rmtree("images/ant")

    shutil.copytree(target_images, "images")
    args = command_line("images", "run", "source_only", **{"model.source": source_folder})
    assert attempt(args, Remove()) == 0
    assert {Path(image["alt"]).parent.name for image in Page("run").all("img")} >= {"bee"}
    assert not any("/ant/" in image["alt"] for image in Page("run").all("img"))


@pytest.mark.parametrize("classes", [["ant", "bee", "dog"], None])
def test_source_models_argmax_is_shown_even_if_the_baseline_rejects_everything(
    classes, source_folder, target_images, model, capsys
):
    images, labels = load_images(target_images)
    right = (model(images).logits.argmax(dim=1) == labels)[labels < 4]
    argmax = f"{100 * right.double().mean():.1f}"
    options = {"model.source": source_folder, "model.threshold": 0, "data.classes": classes}
    results = run("fit", target_images, "run", "source_only", **options, report=True)
    assert results["source_metrics"]["known_accuracy"] == 0 < float(argmax)
    print_summary(results, Path("run"))
    printed, page = capsys.readouterr().out, Page("run")
    assert re.search(rf"Argmax on known +{argmax} +{argmax}", printed)
    assert f"from {argmax} unadapted" in page.texts
    if classes:
        assert re.search(rf"Accuracy +{argmax} +0.0", printed)
        assert "from 0.0 unadapted" not in page.texts
        assert "source model: 0.0" not in page.source
    for text in (printed, page.source):
        assert ("rejecting images of high entropy" in text) == (classes is None)
        assert "100.0% of the predictions differ" in text


def test_rejected_images_are_shown_in_clusters_the_largest_first(source_folder):
    for name, count in {"eel": 5, "<b>fox": 14}.items():
        write_images(Path("images"), [name], count, shifted=False)
    options = {"model.source": source_folder, "model.threshold": 0, "report": True}
    run("test", "images", "run", **options)
    page = Page("run")
    headings = [text for text in page.texts if "of them labelled" in text]
    assert headings == ["14 images, 14 of them labelled <b>fox", "5 images, 5 of them labelled eel"]
    shown = [Path(image["alt"]).parent.name for image in page.all("img")]
    assert shown[-17:] == ["<b>fox"] * 12 + ["eel"] * 5


def test_page_can_be_switched_off(source_folder, target_images):
    run("test", target_images, "run", **{"model.source": source_folder, "report": False})
    assert not Path("run/report.html").exists()


def test_map_is_a_pca_and_is_turned_to_match():
    features = torch.randn(30, 8, generator=torch.Generator().manual_seed(0)).double()
    expected = PCA(2).fit_transform(features / features.norm(dim=1, keepdim=True))
    points = principal_plane(features)
    np.testing.assert_allclose(pdist(points), pdist(expected), atol=1e-9)
    torch.testing.assert_close(turned_towards(points.flip(1) * 2, points), points * 2)


@settings(max_examples=10)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=9))
def test_any_curve_fits_its_chart(values):
    axes = charts.lines([(charts.GREY, list(enumerate(values)))], len(values), "", None)
    low, high = axes.get_ylim()
    assert low <= min(*values, 0) + 1e-30
    assert max(values) <= high
    assert "nan" not in charts.as_svg(axes)

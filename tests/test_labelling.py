"""sfda review, --data.labels and sfda verdict."""

import csv
import itertools
import math
import shutil
from pathlib import Path

import openpyxl
import pytest
import torch
import torch.nn.functional as F
from helpers import SOURCE_CLASSES, predictions, run, write_images
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from sfda import InputError
from sfda.cli import labels as commands
from sfda.data import find_images
from sfda.data.names import is_typo_of
from sfda.labelling.finished_run import FinishedRun
from sfda.labelling.review import review
from sfda.labelling.selection import choose
from sfda.labelling.sheet import clean_labels, read_sheet
from sfda.labelling.verdict import Verdict, judge
from sfda.modules import ImageDataModule
from sfda.reporting.record import Record
from sfda.reporting.run_folder import RunFolder
from sfda.types import Outputs, Prediction, Step


def truth(path):
    return Path(path).parent.name


def paths_in(sheet):
    return [path for path, _ in read_sheet(sheet)]


def write_sheet(file, rows):
    with open(file, "w", newline="", encoding="utf-8") as text:
        csv.writer(text).writerows([("path", "label"), *rows])
    return str(file)


def fill(sheet):
    return write_sheet(sheet, [(path, truth(path)) for path in paths_in(sheet)])


def answers(labels):
    labels = torch.as_tensor(labels)
    return Prediction(labels, torch.ones(len(labels)), torch.zeros(len(labels)))


def write_run(paths, names, after, before, given=None):
    """A finished run with these predictions."""
    folder, record = RunFolder("run"), Record(len(paths), names, predictor=object())
    outputs = Outputs.of(torch.randn(len(paths), 8, generator=torch.Generator().manual_seed(0)))
    record.add(Step(outputs, answers(after), source_prediction=answers(before)))
    record.write_predictions(folder.predictions, paths, given)
    record.write_embeddings(folder.embeddings)
    folder.results.write_text("{}")
    folder.config.write_text("data: {}")
    return FinishedRun("run")


@pytest.fixture
def finished():
    """Of 40 images, adapting mended the 10 bees and the 10 eels, and spoilt the 10 dogs."""
    paths = find_images(write_images(Path("d"), ["ant", "bee", "dog", "eel"], 40, True)).paths
    after, before = (torch.tensor(c).repeat_interleave(10) for c in ([0, 1, 2, 4], [0, 0, 3, 0]))
    return write_run(paths, SOURCE_CLASSES, after, before)


def blobs(sizes):
    owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(owners), len(sizes), generator=torch.Generator().manual_seed(0))
    return F.normalize(F.one_hot(owners) + 0.02 * noise).half(), owners


def test_choice_is_the_middle_of_each_cluster_and_a_second_round_takes_the_rest():
    points, owners = blobs([5, 40, 20, 10, 30])
    chosen = choose(points, 5)
    assert owners[chosen].tolist() == [1, 4, 2, 3, 0]
    members = points[owners == 1].float()
    assert chosen[0] == 5 + (members - members.mean(dim=0)).norm(dim=1).argmin()
    assert owners[choose(points, 2, chosen[:3])].tolist() == [3, 0]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=20), st.integers(1, 8), st.integers(0, 3))
def test_choice_repeats_no_picture_and_takes_no_blank_or_labelled_one(pictures, count, labelled):
    points = F.one_hot(torch.tensor(pictures), 7)[:, 1:].half()  # Picture 0 is a row of zeros.
    chosen = [pictures[row] for row in choose(points, count, torch.arange(len(points))[:labelled])]
    left = set(pictures) - {0, *pictures[:labelled]}
    assert len(chosen) == len(set(chosen) & left) == min(count, len(left))


def test_record_keeps_the_predictors_embedding_or_a_projection_of_the_students():
    class Embedding:
        def embed(self, outputs):
            return 3 * outputs.logits

    wide = torch.randn(9, 2048, generator=torch.Generator().manual_seed(0)).cumsum(dim=0)
    step = Step(Outputs.of(torch.eye(9), wide), answers([0] * 9))
    assert torch.equal(Record(9, "ab", False, Embedding()).fill([step])["embeddings"], torch.eye(9))
    kept, unit = Record(9, "ab", False, object()).fill([step])["embeddings"], F.normalize(wide)
    assert (kept.shape, kept.dtype) == ((9, 512), torch.float16)
    assert (kept.float() @ kept.float().T - unit @ unit.T).abs().max() < 0.15


def test_rounds_keep_filled_sheets_and_pick_other_images(finished):
    first = review(finished, 6).folder / "labels.csv"
    assert first.read_text().splitlines()[:2] == ["path,label", f"{paths_in(first)[0]},"]
    assert review(finished, 5).folder == Path("run/review")  # Nobody had worked there.
    content = Path(fill(first)).read_bytes()
    second = review(finished, 5)
    assert (second.folder.name, second.earlier) == ("review-2", [str(first)])
    assert first.read_bytes() == content
    saved = fill(shutil.copy(second.folder / "labels.csv", "downloaded.csv"))
    third = review(finished, 99, sheets=[saved]).folder / "labels.csv"
    assert sorted(paths_in(first) + paths_in(saved) + paths_in(third)) == list(finished.paths)


def test_review_finds_the_images_from_another_directory(finished, monkeypatch):
    monkeypatch.chdir("d/ant")
    assert review(FinishedRun("../../run"), 3).size == 3


def test_labels_come_back_from_excel_or_as_class_folders(finished):
    folder = review(finished, 6).folder
    paths = paths_in(folder / "labels.csv")
    typed = dict(zip(paths, ["Ant ", "UNKNOWN", "Füchse", "füchse", "", "n.a."], strict=True))
    book = openpyxl.Workbook()
    for row in (("path", "label"), *typed.items()):
        book.active.append(row)
    book.save(folder / "labels.xlsx")
    lines = [f"{path};{label}\r\n" for path, label in typed.items()]
    Path("excel.csv").write_bytes("".join(["Path;Label\r\n", *lines]).encode("cp1252"))
    for copy, label in zip(sorted(folder.glob("images/*")), typed.values(), strict=True):
        (folder / "images" / label).mkdir(exist_ok=True)
        copy.rename(folder / "images" / label / copy.name)
    for sheet in ("excel.csv", "run/review/labels.xlsx", "run/review/images"):
        data = ImageDataModule("d", labels=sheet)
        images, names = data.labelled_images(SOURCE_CLASSES)
        pictures = dict(zip((Path(p).read_bytes() for p in images.paths), names, strict=True))
        taught = [pictures.get(Path(path).read_bytes()) for path in paths]
        assert taught == ["ant", "unknown", "Füchse", "Füchse", None, None]
        assert data.image_sets[0].for_classes(["N.A.", "ant"]).n_given == 5
        stream = data.image_sets[0].for_classes(SOURCE_CLASSES)
        unscored = [
            p for p, n in zip(stream.paths, stream.labels(SOURCE_CLASSES), strict=True) if n < 0
        ]
        assert (unscored, stream.n_given) == (sorted(paths[:4]), 4)


def test_sheet_is_refused_if_empty_contradictory_or_of_missing_images(finished):
    first, second = finished.paths[:2]
    cases = {
        "holds no labels": [(first, "")],
        r"different labels.*\(ant, bee\)": [(first, "ant"), (f"./{first}", "bee")],
        r"do not exist: d/ant/gone\.png": [
            (first, "ant"),
            (second, "ant"),
            ("d/ant/gone.png", "ant"),
        ],
    }
    for message, rows in cases.items():
        with pytest.raises(InputError, match=message):
            ImageDataModule("d", labels=write_sheet("a.csv", rows)).labelled_images(SOURCE_CLASSES)


@pytest.mark.parametrize(
    "labels", [["dgo"], ["Dogs"], ["ct"], ["unkown"], ["foxes", "fxoes"], ["3"], ["#NAME?"]]
)
def test_likely_typo_is_queried_until_it_is_confirmed(labels):
    with pytest.raises(InputError, match=rf"Check these labels: '{labels[0][:5]}.*\(new\)"):
        clean_labels(labels, SOURCE_CLASSES)
    confirmed = [f"{label} (new)" for label in labels]
    assert clean_labels(confirmed + labels, SOURCE_CLASSES) == labels * 2


def test_next_number_is_a_new_class_and_no_typo():
    assert clean_labels(["6", "05", "11", "grade 2"], ["5", "10", "grade 1"]) == [
        "6",
        "5",
        "11",
        "grade 2",
    ]


@given(st.text("abc", min_size=2, max_size=4))
def test_typos_are_the_names_one_edit_away(name):
    cuts = [(name[:at], name[at:]) for at in range(len(name) + 1)]
    edits = {a + letter + b[skip:] for a, b in cuts for letter in ("", *"abc") for skip in (0, 1)}
    edits |= {a + b[:2][::-1] + b[2:] for a, b in cuts}
    others = ["".join(word) for n in range(2, 6) for word in itertools.product("abc", repeat=n)]
    assert {o for o in others if is_typo_of(name, o)} == {e for e in edits if len(e) > 1} - {name}


def test_verdict_counts_its_sample_and_is_exact_once_all_changes_are_labelled(finished, capsys):
    first = fill(review(finished, 12, "verdict").folder / "labels.csv")
    worse = [truth(path) for path in paths_in(first)].count("dog")
    assert judge(finished, [first]) == Verdict(40, 30, 12 - worse, worse, 0)
    assert judge(finished, [first]).gain == pytest.approx(0.75 * (12 - 2 * worse) / 12)
    commands.main("review", ["run", "--count", "50", "--purpose", "verdict"])
    second = fill("run/review-2/labels.csv")
    assert f"sfda verdict run {first} {second}" in capsys.readouterr().out
    commands.main("verdict", ["run", second, first])
    assert (
        "+25.0 points (95% interval +25.0 to +25.0).\nAdapting helped." in capsys.readouterr().out
    )


def test_verdict_takes_class_folders_and_a_sheet_that_was_sorted_or_left_unfinished(finished):
    folder = review(finished, 12, "verdict").folder
    rows = [(path, truth(path)) for path in paths_in(folder / "labels.csv")]
    for copy, (_, label) in zip(sorted(folder.glob("images/*")), rows, strict=True):
        (folder / "images" / label).mkdir(exist_ok=True)
        copy.rename(folder / "images" / label / copy.name)
    whole = judge(finished, [folder / "images"])
    assert whole == judge(finished, [write_sheet("a.csv", sorted(rows))])
    gaps = [(path, "" if i in (3, 10, 11) else label) for i, (path, label) in enumerate(rows)]
    partial = judge(finished, [write_sheet("a.csv", gaps)])
    assert (whole.labelled, partial.labelled, partial.skipped) == (12, 9, 1)


def test_verdict_refuses_labels_that_were_chosen_or_learnt_from(finished):
    rows = [(p, truth(p)) for p in paths_in(review(finished, 12, "verdict").folder / "labels.csv")]
    to_learn = [(p, truth(p)) for p in paths_in(review(finished, 12).folder / "labels.csv")]
    flattering = [row for row in rows if row[1] != "dog"]
    for chosen in (to_learn, flattering, [*rows, (finished.paths[0], "ant")]):
        with pytest.raises(InputError, match="not a random sample"):
            judge(finished, [write_sheet("a.csv", chosen)])
    taught = write_run(finished.paths, SOURCE_CLASSES, [1] * 40, [0] * 40, dict(rows))
    with pytest.raises(InputError, match="learnt from"):
        judge(taught, [write_sheet("a.csv", rows)])


def coverage(changed, better, worse, drawn):
    """The chance that the interval holds the truth, summed over every possible sample."""
    ways = 0
    for b, c in itertools.product(range(drawn + 1), repeat=2):
        if (neither := drawn - b - c) >= 0:
            low, high = Verdict(changed, changed, b, c, neither).interval
            if low - 1e-9 <= (better - worse) / changed <= high + 1e-9:
                rest = math.comb(changed - better - worse, neither)
                ways += math.comb(better, b) * math.comb(worse, c) * rest
    return ways / math.comb(changed, drawn)


@pytest.mark.parametrize(("changed", "drawn"), [(60, 50), (200, 30), (200, 50), (5000, 50)])
def test_interval_covers_the_truth_whatever_it_is(changed, drawn):
    shares = [
        pair for pair in itertools.product([0, 2, 10, 30, 50, 70, 90], repeat=2) if sum(pair) <= 100
    ]
    chances = [coverage(changed, changed * b // 100, changed * c // 100, drawn) for b, c in shares]
    assert min(chances) >= 0.93
    assert sum(chances) / len(chances) < 0.98


def test_skipping_the_spoilt_images_cannot_make_harm_look_like_help():
    assert Verdict(1000, 500, 20, 0, 0).interval[0] > 0
    assert Verdict(1000, 500, 20, 0, 0, skipped=30).interval[0] < -0.1


def test_loop_of_fit_review_learn_and_verdict(source_folder, target_images):
    options = {"model.source": source_folder, "report": False}
    results = run("fit", target_images, "first", "bn", **options)
    changed = [row["prediction"] != row["source_prediction"] for row in predictions("first")]
    assert results["share_changed"] == sum(changed) / 53
    lengths = load_file("first/embeddings.safetensors")["embeddings"].float().norm(dim=1)
    assert lengths.tolist() == pytest.approx([1] * 53, abs=0.01)

    commands.main("review", ["first", "--count", "8"])
    taught = paths_in(fill("first/review/labels.csv"))
    options["data.labels"] = "first/review/labels.csv"
    results = run("fit", target_images, "second", "auto", **options)
    assert (results["n_given"], results["n_scored"]) == (8, 45)
    rows = predictions("second")
    assert {r["path"] for r in rows if r["given_label"]} == set(taught)
    assert not set(taught) & set(paths_in(review(FinishedRun("second"), 8).folder / "labels.csv"))

    commands.main("review", ["second", "--count", "53", "--purpose", "verdict"])
    second = FinishedRun("second")
    verdict = judge(second, [fill("second/review/labels.csv")])
    others = [row for row in rows if not row["given_label"]]
    named = {
        name: name if name in second.class_names else "unknown" for name in map(truth, second.paths)
    }
    before = sum(row["source_prediction"] == named[truth(row["path"])] for row in others) / 45
    assert verdict.gain == pytest.approx(results["metrics"]["accuracy"] - before)

    write_sheet(options["data.labels"], [(taught[0], "cat")])
    with pytest.raises(InputError, match="holds another run"):
        run("fit", target_images, "second", "auto", **options)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 1000])
def test_page_is_filled_in_from_the_keyboard_and_keeps_text_as_text(classes):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    odd = '=</script><b id="x">é, "y"'
    names = [*(f"class {number}" for number in range(classes - 1)), odd]
    paths = find_images(write_images(Path("@d"), ["<i>&amp;", "a,'b"], 5, True)).paths
    for number, path in enumerate(paths):
        paths[number] = str(Path(path).rename(Path(path).with_name(f"<i>{number}.png")))
    page_file = review(write_run(paths, names, [1] * 5, [0] * 5), 5).folder / "index.html"
    content = page_file.read_bytes()
    review(write_run(paths, names, [0] * 5, [1] * 5), 5)
    assert page_file.read_bytes() == content  # So it shows no prediction.

    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        problems, requests = [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
        page.goto(page_file.resolve().as_uri())
        for text, keys in [("script", []), (f"ss {classes - 2}", []), ("un", ["ArrowDown"])]:
            page.keyboard.type(text)
            assert 1 <= page.locator("#options li:visible").count() <= 9
            assert not page.locator("#x, i").count()
            for key in [*keys, "Enter"]:
                page.keyboard.press(key)
        page.reload()
        page.keyboard.type("UNK\n")
        assert page.inner_text("#progress") == "4 of 5 labelled"
        assert page.evaluate("[...document.images].every(image => image.naturalWidth == 16)")
        for start_saving in (lambda: page.keyboard.press("Control+s"), page.locator("#save").click):
            with page.expect_download() as download:
                start_saving()
            download.value.save_as("saved.csv")
    assert not problems
    assert set(requests) <= {"file", "data", "blob"}
    assert not any(
        c[:1] in ("=", "@")
        for row in csv.reader(Path("saved.csv").read_text().splitlines())
        for c in row
    )
    images, labels = ImageDataModule("@d", labels="saved.csv").labelled_images(names)
    assert labels == [odd, f"class {classes - 2}", "un", "unknown"]
    assert images.paths == paths_in("run/review/labels.csv")[:4]

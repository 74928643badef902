"""Label files and class names as people have them."""

import csv
import io
import json
import os
from pathlib import Path

import openpyxl
import pytest
import torch
from helpers import run
from hypothesis import given
from hypothesis import strategies as st

from sfda import InputError
from sfda._utils.names_file import read_names_file
from sfda.data import ImageSet, find_images
from sfda.data.label_files import read_rows
from sfda.modules import ImageDataModule
from sfda.reporting.label_notes import _order_hint, label_notes

EXPECTED = [("d/images/007.jpg", "café"), ("d/images/b.2.png", "dog")]


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def found(path, **options):
    images = find_images(path, **options)
    return [(os.path.relpath(p), c) for p, c in zip(images.paths, images.classes, strict=True)]


def records(separator, *rows):
    return separator.join(json.dumps({"file_name": f, "label": label}) for f, label in rows)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "image_id,dx,age\n007,café,3\nb.2,dog,4"),
        ("a.csv", "id,label,size\n007,café,3\nb.2,dog,4\nTotal,,7"),
        ("a.csv", "id,Type\n7,café\nB.2,dog"),
        ("a.csv", "Name,Kim\n\nid;filename;class\n1;007.jpg;café\n2;b.2.png;dog"),
        ("a.csv", ",Tier,Foto\n1,café,007.jpg\n2,dog,b.2.png"),
        ("a.csv", "image,dog,café,yak\n007,0.0,1.0,0.0\nb.2,1.0,0.0,0.0"),
        ("a.csv", "filename, café, dog\n007.jpg, TRUE, FALSE\nb.2.png, FALSE, TRUE"),
        ("a.txt", "007 café\nb.2 dog"),
        ("a.txt", "path label\nimages/007.jpg café\nimages/b.2.png dog"),
        ("a.jsonl", records("\n", ("images/007.jpg", "café"), ("images/b.2.png", "dog"))),
        ("a.json", f"[{records(',', ('007.jpg', 'café'), ('b.2.png', 'dog'))}]"),
        ("a.json", '{"007.jpg": "café", "b.2.png": "dog"}'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_label_file_in_any_usual_form_gives_the_same_images(name, text, encoding):
    touch(*(path for path, _ in EXPECTED))
    Path("d", name).write_text(text, encoding, newline="\r\n")
    assert found(f"d/{name}") == EXPECTED


def test_workbook_is_read_with_its_title_gaps_and_numbers():
    touch(*(path for path, _ in EXPECTED))
    book = openpyxl.Workbook()
    for row in (["Week 3"], [], [None, "Image ID", "Class"], [None, 7, 1.0], [], [None, "b.2", 0]):
        book.active.append(row)
    book.save("d/a.xlsx")
    assert found("d/a.xlsx", class_order=["dog", "café"]) == EXPECTED
    Path("d/a.xlsx").write_text("path,label")
    with pytest.raises(InputError, match="Cannot read the workbook"):
        found("d/a.xlsx")


@given(
    st.lists(
        st.text('aé€ß ,;"|1', min_size=1, max_size=5).map("x{}x".format), min_size=1, max_size=4
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_table_gives_back_its_cells(tmp_path_factory, words, delimiter, encoding, end):
    file, text = tmp_path_factory.mktemp("table") / "a.csv", io.StringIO()
    rows = [(f"{word}.jpg", word) for word in words]
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerows([("path", "label"), *rows])
    file.write_bytes(text.getvalue().encode(encoding))
    assert read_rows(file) == rows


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.jsonl", records("\n", ("images/a.JPEG", "n01443537"))),
        ("val_annotations.txt", "a.JPEG\tn01443537\t0\t32\t44\t62\n"),
    ],
)
def test_folder_is_labelled_by_its_standard_file(name, text):
    touch("val/images/a.JPEG", "val/images/b.JPEG")
    Path("val", name).write_text(text)
    assert found("val") == [("val/images/a.JPEG", "n01443537"), ("val/images/b.JPEG", None)]
    assert found(f"val/{name}") == found("val")[:1]


def test_ids_in_two_folders_go_by_the_files_name_or_are_refused():
    touch("train_images/1.png", "test_images/1.png")
    for name in ("train.csv", "labels.csv"):
        Path(name).write_text("id,label\n1,cat")
    assert found("train.csv") == [("train_images/1.png", "cat")]
    with pytest.raises(InputError, match=r"could be test_images/1\.png, train_images/1\.png"):
        found("labels.csv")
    assert found("labels.csv", root="test_images") == [("test_images/1.png", "cat")]


def test_unclear_labels_are_named(caplog):
    touch("a.jpg", "b.jpg")
    Path("a.csv").write_text("path,label\na.jpg,cat\nb.jpg,Dog\na.jpg,dog\nb.jpg,dog")
    assert [label for _, label in found("a.csv")] == [None, "Dog", None, "dog"]
    assert "a.jpg (cat, dog)." in caplog.text
    Path("a.csv").write_text("path,cat,dog\na.jpg,1,0\nb.jpg,1,1")
    with pytest.raises(InputError, match=r"several classes \(cat, dog\)"):
        found("a.csv")
    Path("a.csv").write_text("path,colour,kind\na.jpg,red,cat")
    assert found("a.csv") == [("a.jpg", None)]
    assert "--data.label_column" in caplog.text
    assert found("a.csv", label_column="Kind") == [("a.jpg", "cat")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "café\r\n\r\ntabby cat\r\nstage 1\r\n"),
        ("a.txt", "Class names\ncafé\ntabby cat\nstage 1"),
        ("a.csv", 'label;\n"café";\n"tabby cat";\n;\nstage 1;'),
        ("a.txt", "Our animals\n\nName\ncafé\ntabby cat\nstage 1"),
        ("a.csv", "```csv\nid,name\n0.0,café\n1.0,tabby cat\n2.0,stage 1\n```"),
        ("a.txt", "café, tabby cat, stage 1\n"),
        ("a.txt", "1 tabby cat\n0 café\n2 stage 1"),
        ("a.txt", "1: café\n2: tabby cat\n3: stage 1"),
        ("a.csv", "My classes\nid,wnid,name\n2,n2,stage 1\n0,n0,café\n1,n1,tabby cat"),
        ("a.csv", "name;index\ntabby cat;1\ncafé;0\nstage 1;2"),
        ("a.json", '["café", "tabby cat", "stage 1"]'),
        ("a.json", '{"id2label": {"1": "tabby cat", "0": "café", "2": "stage 1"}}'),
        ("a.json", '{"tabby cat": 1, "café": 0, "stage 1": 2}'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_names_file_in_any_usual_form_gives_the_same_order(name, text, encoding):
    Path(name).write_bytes(text.encode(encoding))
    assert read_names_file(Path(name)) == ["café", "tabby cat", "stage 1"]


@pytest.mark.parametrize(
    "names",
    [
        ["stage 0", "stage 1"],
        ["0 - zero", "1 - one"],
        ["1 star", "2 stars", "3 stars"],
        ["tench, Tinca", "ox"],
    ],
)
def test_numbers_and_commas_inside_names_are_kept(names):
    Path("a.txt").write_text("\n".join(names))
    assert read_names_file(Path("a.txt")) == names


@pytest.mark.parametrize("folders", [["0", "1", "2"], ["00", "01", "02"], ["1", "2", "3"]])
def test_class_order_names_numbered_folders(folders):
    touch(*(f"d/{name}/a.jpg" for name in (*folders, "unlabeled")))
    images = find_images("d", class_order=["yak", "cat", "dog"])
    assert images.labels(["cat", "dog", "yak"]).tolist() == [2, 0, 1, -1]


def test_spellings_are_one_class_and_placeholders_none_unless_the_model_has_them():
    names = ["Zero", "zero", "NA", "None", "unlabeled", "yak", "07"]
    images = ImageSet(names, names)
    assert images.labels(["zero", "7"]).tolist() == [0, 0, -1, -1, -1, 2, 1]
    assert images.labels(["zero", "Zero", "none"]).tolist() == [1, 0, -1, 2, -1, 3, 3]
    expected = ["yak"], ["NA", "None", "unlabeled"], [["Zero", "zero"]]
    assert images.mismatches(["zero", "7"]) == expected


@pytest.mark.parametrize(
    "folders", [["train", "val", "test"], ["seg_train", "seg_test"], ["Train"]]
)
def test_splits_are_not_taken_for_classes(folders):
    touch(*(f"d/{name}/cat/a.jpg" for name in folders))
    with pytest.raises(InputError, match="holds splits, not classes"):
        find_images("d")
    assert len(ImageDataModule("d", labelled=False).image_sets[0]) == len(folders)
    touch("things/train/a.jpg", "things/test_tube/a.jpg", "things/freight_train/a.jpg")
    assert len(find_images("things").class_names) == 3


def test_source_model_gets_no_class_from_a_placeholder_or_a_second_spelling():
    def classes(**options):
        return ImageDataModule("d", domain="source", **options).image_sets[0].class_names

    touch("d/rock/a.jpg", "d/none/a.jpg", "d/unlabelled/a.jpg")
    assert classes() == ["none", "rock"]
    touch("d/Rock_/a.jpg", "d/ro ck/a.jpg")
    with pytest.raises(InputError, match="ro ck and rock"):
        classes()
    assert classes(classes=["rock", "ro ck"]) == ["ro ck", "rock"]


def test_wrong_class_order_gets_a_hint_and_a_weak_model_none():
    truth, names = torch.arange(120) % 4, ["ant", "bee", "cat", "dog"]
    assert "ant are often called bee" in _order_hint(names, truth, (truth + 1) % 4)
    assert "Only 50%" in _order_hint(names, truth, torch.tensor([0, 1, 3, 2])[truth])
    guesses = torch.randint(4, (120,), generator=torch.Generator().manual_seed(0))
    for answers in (truth, guesses, torch.zeros_like(truth)):
        assert _order_hint(names, truth, answers) is None


def test_partly_labelled_run_says_what_its_scores_rest_on(source_folder, target_images):
    images = find_images(target_images)
    labels = [name if i % 5 == 0 else "NA" for i, name in enumerate(images.classes)]
    rows = [f"{path},{label}" for path, label in zip(images.paths, labels, strict=True)]
    Path("a.csv").write_text("\n".join(["path,label", *rows]))
    results = run("test", "a.csv", "run", **{"model.source": source_folder, "report": False})
    assert label_notes(results) == [
        "The scores rest on the labels of 11 of the 53 images.",
        "The model lacks these classes, so they count as unknown: eel.",
        "These count as no label: NA.",
    ]

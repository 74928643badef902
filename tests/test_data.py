"""Decoding, discovery, lists, class matching and splits."""

import json
import os
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import command_line, load_images, predictions, run, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

from sfda import InputError, presets
from sfda.cli import inspect_data
from sfda.data import ClassSplit, ImageCache, find_images
from sfda.data.decoding import decode
from sfda.data.names import match_classes
from sfda.models import Preprocessing
from sfda.models.class_orders import class_order
from sfda.modules import ImageDataModule


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def listed(text, name="list.txt", **options):
    Path(name).write_bytes(text.encode())
    images = find_images(name, **options)
    return [(os.path.relpath(p), c) for p, c in zip(images.paths, images.classes, strict=True)]


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("grey.png", Image.new("L", (4, 4), 77), {}, [77, 77, 77]),
        ("bits.png", Image.new("1", (4, 4), 1), {}, [255, 255, 255]),
        ("palette.gif", palette(), {}, [10, 20, 30]),
        ("clear.png", palette(), {"transparency": 1}, [255, 255, 255]),
        ("alpha.png", Image.new("RGBA", (4, 4), (0, 0, 255, 51)), {}, [204, 204, 255]),
        ("grey_alpha.png", Image.new("LA", (4, 4), (0, 0)), {}, [255, 255, 255]),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {"quality": 100}, [255, 0, 0]),
        ("deep.png", Image.new("I;16", (4, 4), 100 * 257), {}, [100, 100, 100]),
        ("deep.tif", Image.new("I;16B", (4, 4), 100 * 257), {}, [100, 100, 100]),
        ("float.tif", Image.new("F", (4, 4), 0.2), {}, [51, 51, 51]),
        ("png_inside.jpg", Image.new("RGB", (4, 4), (1, 2, 3)), {"format": "PNG"}, [1, 2, 3]),
    ],
)
def test_image_decodes_to_the_colour_that_a_viewer_shows(name, image, options, colour):
    image.save(name, **options)
    assert decode(name).flatten(1).unique(dim=1).flatten().tolist() == colour


def test_rotated_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # The stored image's left side is the top.
    Image.fromarray(np.array([[9, 0, 0]] * 2, np.uint8)).save("photo.png", exif=exif)
    assert decode("photo.png")[0].tolist() == [[9, 9], [0, 0], [0, 0]]


@pytest.mark.parametrize(("height", "decoded"), [(127, 127), (130, 65), (1000, 125)])
def test_large_jpeg_is_decoded_smaller_and_resizes_to_the_same_picture(height, decoded):
    exif = Image.Exif()
    exif[0x0112] = 6
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(coarse).resize((2 * height, height)).save("photo.jpg", exif=exif)
    assert decode("photo.jpg", 32).shape == (3, 2 * decoded, decoded)
    reduced, full = (Preprocessing(32).resize(decode("photo.jpg", s)[None]) for s in (32, 0))
    assert (reduced.float() - full).abs().mean() < 1.5


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_huge_image_is_refused_from_its_header(side):
    Image.new("L", (1, 1)).save("huge.png")
    content = bytearray(Path("huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    with pytest.raises(InputError, match=r"huge\.png.*pixels"):
        decode("huge.png")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".gif", ".webp", ".bmp"])
def test_truncated_image_is_named(suffix):
    file = Path("cut").with_suffix(suffix)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)).save(file)
    content = file.read_bytes()
    for length in (0, 10, len(content) // 2):
        file.write_bytes(content[:length])
        with pytest.raises(InputError, match=f"Cannot read the image {file}"):
            decode(str(file))


@pytest.mark.parametrize(("batch_size", "num_workers"), [(1, 0), (16, 1)])
def test_unreadable_files_get_an_empty_row_and_a_warning(
    source_folder, target_images, caplog, batch_size, num_workers
):
    options = {"model.source": source_folder, "save_outputs": True, "report": False}
    options |= {"data.batch_size": batch_size, "data.num_workers": num_workers}
    images = shutil.copytree(target_images / "ant", "images/ant").removesuffix("/ant")
    clean = run("test", images, "clean", **options)
    broken = ["images/ant/!first.jpg", "images/ant/010.png", "images/ant/phone.HEIC"]
    touch(*broken)
    results = run("test", images, "run", **options)
    assert (results["metrics"], results["per_class"]) == (clean["metrics"], clean["per_class"])
    assert (results["n_samples"], results["n_unreadable"]) == (14, 3)
    rows = predictions("run")
    assert [row["path"] for row in rows] == find_images(images).paths
    assert [row["path"] for row in rows if not row["prediction"]] == broken
    assert [r["prediction"] for r in rows if r["prediction"]] == [
        row["prediction"] for row in predictions("clean")
    ]
    blank = load_file("run/outputs.safetensors")["features"].isnan().all(dim=1)
    assert blank.tolist() == [not row["prediction"] for row in rows]
    assert [caplog.text.count(path) for path in broken] == [1, 1, 1]


def test_offline_method_survives_an_unreadable_file(source_folder, target_images, caplog):
    images = shutil.copytree(target_images, "images")
    touch("images/bee/broken.png")
    results = run(
        "fit", images, "run", "nrc", **{"model.source": source_folder, "trainer.max_epochs": 2}
    )
    assert (results["n_samples"], len(predictions("run"))) == (53, 54)
    assert caplog.text.count("broken.png") == 1


@pytest.mark.slow
def test_two_ranks_set_the_same_unreadable_files_aside(source_folder, target_images):
    images = shutil.copytree(target_images, "images")
    touch(*(f"images/bee/broken{index}.png" for index in range(6)))
    options = {"model.source": source_folder, "report": False}
    assert run("fit", images, "one", "comet", **options)["n_unreadable"] == 6
    flags = command_line(images, "two", "comet", **options, **{"trainer.devices": 2})
    subprocess.run([sys.executable, "-m", "sfda", "fit", *flags], check=True, timeout=600)
    assert [r["prediction"] for r in predictions("two")] == [
        r["prediction"] for r in predictions("one")
    ]
    scores = [
        json.loads(Path(name, "results.json").read_text())["metrics"] for name in ("one", "two")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_folder_without_a_readable_image_is_refused(source_folder):
    touch("images/a.jpg", "images/b.jpg")
    with pytest.raises(InputError, match="No image can be read"):
        run("predict", "images", "run", **{"model.source": source_folder})


def test_real_folder_is_read_in_sorted_order_without_its_litter():
    kept = ["d/Bär/2019/x y.JPG", "d/Bär/z.Jpeg", "d/cat/猫.png", "d/loose.webp"]
    litter = [".DS_Store", "cat/._猫.png", "cat/Thumbs.db", "__MACOSX/cat/a.png", ".cache/a.png"]
    touch(*reversed(kept), *(f"d/{name}" for name in litter))
    Path("d/cat/circle").symlink_to("..")
    images = find_images("d")
    assert (images.paths, images.classes) == (kept, ["Bär", "Bär", "cat", None])
    assert images.labels(["cat", "dog"]).tolist() == [2, 2, 0, -1]
    assert ImageDataModule("d", labelled=False).image_sets[0].class_names == []


def test_official_layouts_are_read_as_they_unpack():
    touch("office31/amazon/images/bike/1.jpg", "office31/dslr/images/bike/1.jpg")
    assert find_images("office31/amazon").classes == ["bike"]
    with pytest.raises(InputError, match="Name one of them: amazon"):
        find_images("office31")
    touch("styles/photo/1.jpg", "styles/sketch/1.jpg")
    assert find_images("styles").classes == ["photo", "sketch"]

    touch("test/trunk01/a.jpg", "test/trunk02/b.jpg")
    assert find_images("test").classes == [None, None]
    Path("test/image_list.txt").write_text("trunk02/b.jpg 11\ntrunk01/a.jpg 2\n")
    assert find_images("test").classes == ["truck", "bus"]


def test_missing_benchmark_says_where_to_get_it():
    with pytest.raises(InputError, match=r"hemanthdv\.org.*Real World}/CLASS"):
        find_images("data/OfficeHome/Art")
    with pytest.raises(InputError, match=r"csr\.bu\.edu"):
        ImageDataModule("here", split=ClassSplit(6, order="visda")).train_dataloader()


@pytest.mark.parametrize(("highest", "name"), [(9, "truck"), (99, "worm")])
def test_cifar_corruption_is_one_fifth_of_its_array(highest, name):
    pixels = np.random.default_rng(0).integers(0, 255, (10, 8, 8, 3), np.uint8)
    np.save("fog.npy", pixels)
    np.save("labels.npy", np.array([0, highest] * 5, np.uint8))
    images = ImageDataModule("fog.npy", severity=2).image_sets[0]
    assert (images.paths, images.classes[1]) == (["fog.npy#2", "fog.npy#3"], name)
    assert np.array_equal(images.read(1).permute(1, 2, 0), pixels[3])
    assert np.array_equal(load_images("fog.npy")[0].permute(0, 2, 3, 1), pixels[8:])
    with pytest.raises(InputError, match=r"Name one corruption in \.: fog\.npy"):
        find_images(".")
    Path("labels.npy").unlink()
    with pytest.raises(InputError, match="zenodo"):
        find_images("fog.npy")


CAT, DOG = "Real World/cat/a 1.jpg", "Real World/dog/b.PNG"


@pytest.mark.parametrize(
    "text",
    [
        f"{DOG} 0\n{CAT} 1\n",
        f"\ufeff{DOG} 7\r\n\r\n{CAT}\t20",
        "/home/them/oh/RealWorld/dog/b.PNG 1\n/home/them/oh/RealWorld/cat/a 1.jpg 0\n",
        '"C:\\data\\Real_World\\dog\\b.PNG" 1\n"C:\\data\\Real_World\\cat\\a 1.jpg" 0\n',
        f"# made by hand\n{DOG} dog\n{CAT} cat \n",
        f"{DOG},dog\n{CAT},cat\n",
        f"path,label\n{DOG},dog\n{CAT},cat\n,\n",
        f'My images\n\nId;Class;"File Name"\n1;dog;{DOG}\n2; cat ;"{CAT}"\n',
        f",image_path,label\n0,{DOG},1.0\n1,{CAT},0.0\n",
    ],
)
def test_list_in_any_usual_form_names_the_same_images(text):
    touch(CAT, DOG)
    assert listed(text) == [(DOG, "dog"), (CAT, "cat")]


def test_labels_are_optional_and_words_win_over_folders():
    touch(CAT, DOG)
    assert listed(f"{DOG}\n{CAT}") == listed(f"path\n{DOG}\n{CAT}") == [(DOG, None), (CAT, None)]
    assert listed(f"path,label\n{DOG},007 x\n{CAT}") == [(DOG, "007 x"), (CAT, None)]
    assert listed(f"{DOG} -1\n{CAT} 3") == [(DOG, None), (CAT, "cat")]


def test_odd_cells_do_not_change_what_the_others_mean(caplog):
    touch(CAT, DOG, "caf\u00e9/a.jpg")
    assert listed(f"path,label\n{DOG},NaN\n{CAT},3") == [(DOG, None), (CAT, "cat")]
    assert listed(f"{CAT} none\ncafe\u0301/a.jpg x") == [(CAT, "none"), ("caf\u00e9/a.jpg", "x")]
    assert not caplog.text
    listed(f"path,label\n{DOG},#REF!\n{CAT},3")
    assert "numbers and words (#REF!)" in caplog.text


def test_classes_come_from_the_level_of_the_paths_that_the_numbers_follow():
    files = ["a/cat/2019/1.jpg", "b/cat/2020/1.jpg", "a/dog/2019/1.jpg", "b/eel/2020/1.jpg"]
    touch(*files)
    text = "".join(f"{file} {label}\n" for file, label in zip(files, [0, 0, 5, 5], strict=True))
    assert [name for _, name in listed(text)] == ["cat", "cat", "dog", "eel"]


def test_numbers_without_class_folders_need_an_order(source_folder):
    touch(*(f"patient{i}/scan.jpg" for i in range(4)))
    text = "".join(f"patient{i}/scan.jpg {i % 2}\n" for i in range(4))
    for order, expected in [(["b", "a"], "b"), ("visda", "aeroplane"), (source_folder, "ant")]:
        assert listed(text, class_order=order)[2][1] == expected
    images = find_images("list.txt")
    assert images.labels(["0", "1"]).tolist() == [0, 1, 0, 1]
    assert images.without_labels().labels(["a", "b"]) is None
    with pytest.raises(InputError, match=r"--data\.class_order"):
        images.labels(["a", "b"])


def test_foreign_list_finds_its_own_domain_under_the_root():
    touch(*(f"o/{d}/images/{c}/1.jpg" for d in ("amazon", "webcam") for c in ("bike", "mug")))
    expected = [(f"o/webcam/images/{name}/1.jpg", name) for name in ("bike", "mug")]
    for start, root in [("/x/webcam/images/", "o"), ("d/webcam/", "o"), ("", "o/webcam")]:
        assert listed(f"{start}bike/1.jpg 0\n{start}mug/1.jpg 1", root=root) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("\n", {}, "names no images"),
        ("x/cat/a.jpg 0", {}, r"such as x/cat/a\.jpg.*--data\.root"),
        (f"{CAT} 0\nnotes\n", {}, "Line 2 "),
        (f"{CAT} 0 1 0\n", {}, "at most one label"),
        (f"{CAT},cat,tabby\n", {}, "the columns path and label"),
        (f"path,label\n{CAT},cat,tabby\n", {}, "Line 2 .* more cells"),
        (f'path,label\n"{CAT},cat\n{DOG},dog\n', {}, "unexpected end"),
        (f"{CAT} 0\n{DOG} 2", {"class_order": ["a", "b"]}, "label 2; the class order ends at 1"),
        (f"{CAT} 1\n{DOG} 0", {"class_order": ["cat", "dog"]}, "gives cat the label 1"),
    ],
)
def test_unclear_list_is_refused_with_its_cause(text, options, message):
    touch(CAT, DOG)
    with pytest.raises(InputError, match=message):
        listed(text, **options)


@given(st.lists(st.text("ab é.#1-", min_size=1, max_size=6), min_size=2, max_size=5), st.randoms())
def test_any_list_gives_back_the_paths_and_classes_that_were_written(
    tmp_path_factory, stems, random
):
    folder = tmp_path_factory.mktemp("list")
    rows = [(f"c{i}/x{stem}.jpg", f"c{i}") for i, stem in enumerate(stems)]
    touch(*(folder / path for path, _ in rows))
    numbers, end = random.sample(range(50), len(rows)), random.choice(["\n", "\r\n", "\r"])
    text = end.join(f"{path} {number}" for (path, _), number in zip(rows, numbers, strict=True))
    found = listed(text, folder / "list.txt")
    assert found == [(os.path.relpath(folder / path), name) for path, name in rows]


def test_class_names_match_across_spellings_but_not_across_classes():
    known = ["Alarm_Clock", "backpack", "caf\u00e9", "1_1", "-1"]
    names = ["alarm clock", "Back_Pack", "cafe\u0301", "11", "1"]
    assert match_classes(names, known) == dict(zip(names[:3], range(3), strict=True))
    assert match_classes(["a", "A"], ["A", "b"]) == {"A": 0}
    with pytest.raises(InputError, match="resemble several"):
        match_classes(["a b"], ["a_b", "A-B"])


def test_target_without_a_shared_class_is_not_scored_in_silence(source_folder, caplog):
    images = write_images(Path("images"), ["unknown", "yak"], 2, shifted=False)
    results = run("test", images, "run", **{"model.source": source_folder, "report": False})
    assert "count as unknown: unknown, yak." in caplog.text
    assert "--data.class_order" in results["order_hint"]
    assert list(results["per_class"]) == ["unknown"]


@pytest.mark.parametrize(
    ("name", "sizes", "last_shared", "first_unknown"),
    [
        ("visda_pda", (12, 6), "knife", None),
        ("visda_oda", (6, 12), "knife", "motorcycle"),
        ("visda_opda", (9, 9), "knife", "skateboard"),
        ("office31_pda", (31, 10), "projector", None),
        ("office31_oda", (10, 21), "projector", "pen"),
        ("office31_opda", (20, 21), "projector", "pen"),
        ("office_home_pda", (65, 25), "Fork", None),
        ("office_home_oda", (25, 65), "Fork", "Glasses"),
        ("office_home_opda", (15, 60), "Candles", "Desk_Lamp"),
        ("domainnet_pda", (345, 200), "nail", None),
        ("domainnet_oda", (200, 345), "nail", "necklace"),
        ("domainnet_opda", (200, 295), "hockey_stick", "necklace"),
    ],
)
def test_shipped_split_is_the_literatures(name, sizes, last_shared, first_unknown):
    split = ClassSplit(**presets.read_config(presets.find_config(name))["data"]["split"])
    source, target = (split.classes(domain, []) for domain in ("source", "target"))
    assert (len(source), len(target)) == sizes
    assert [c for c in target if c in source][-1] == last_shared
    assert next((c for c in target if c not in source), None) == first_unknown


def test_split_forgives_a_rare_gap_and_refuses_other_data(caplog):
    touch(*(f"d/{name.upper()}/1.jpg" for name in class_order("office31")[1:]))
    split = ClassSplit(10, 10, 11, "office31")
    assert len(ImageDataModule("d", split=split).image_sets[0]) == 20
    assert "no class back_pack" in caplog.text
    with pytest.raises(InputError, match="has no class aeroplane"):
        ImageDataModule("d", split=ClassSplit(6, order="visda")).train_dataloader()


def test_list_and_folder_give_the_same_run(source_folder, target_images):
    files = [Path(path).relative_to(target_images) for path in find_images(target_images).paths]
    backwards = {"ant": 9, "bee": 4, "dog": 1, "eel": 0}
    Path("list.txt").write_text("".join(f"/their/{f} {backwards[f.parent.name]}\n" for f in files))
    options = {"model.source": source_folder, "report": False}
    results = run("test", "list.txt", "list", **options, **{"data.root": target_images})
    assert results["metrics"] == run("test", target_images, "folder", **options)["metrics"]
    assert predictions("list") == predictions("folder")


def test_inspect_shows_counts_matches_and_unreadable_files(source_folder, capsys):
    write_images(Path("d"), ["Ant", "[bold]eel"], 5, shifted=False)
    touch("d/Ant/broken.jpg")
    inspect_data.main("inspect", ["d", "--model", str(source_folder)])
    text = " ".join(capsys.readouterr().out.split())
    assert "Ant 4 ant [bold]eel 2 (unknown) 6 images in 2 classes" in text
    assert "model: 1. Unknown to it: 1. Its classes without images: bee, cat, dog" in text
    assert "d/Ant/broken.jpg" in text
    assert "1 unreadable. Sizes: 16×16 (5)" in text


def test_cache_forgets_the_frozen_pass_that_was_used_longest_ago():
    cache, made = ImageCache(1), []
    for key in "abacab":  # There is room for two.
        cache.recall(key, lambda key=key: made.append(key) or [torch.zeros(2**15)])
    assert made == list("abcb")

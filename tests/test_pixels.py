"""Images of more than 8 bits, with a fourth band, or slightly malformed; and their fingerprints."""

import io
import os
import pickle
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load_images, predictions, run
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from sfda import InputError
from sfda._utils.ranks import Ranks
from sfda.data import ImageCache, ImageLoader, ImageSet, decode, find_images, fingerprints, loader
from sfda.modules import ImageDataModule

PICTURE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
PICTURE[0, 0] = 255
GREY = PICTURE[..., :1].repeat(3, axis=2)


def write_deep_png(file, values):
    """Pillow cannot write 16-bit colours."""
    height, width, bands = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 3: 2, 4: 6}[bands], 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    Path(file).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_deep_tiff(file, values, order, deflated):
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflated else data
    height, width, _ = values.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 122}
    tags |= {277: 3, 278: height, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, n, 0) for tag, n in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, len(tags))
    Path(file).write_bytes(start + entries + bytes(4) + data)


def scaled(picture, white):
    return (picture * (white / 255)).round()


def read(path=".", index=0, **options):
    return ImageDataModule(path, **options).image_sets[0].read(index).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("picture", [PICTURE, PICTURE[..., :1]], ids=["colour", "grey"])
def test_any_usual_depth_in_a_16_bit_png_gives_the_picture(bits, picture):
    write_deep_png("a.png", scaled(picture, 2**bits - 1))
    assert (read() == picture).all()


@pytest.mark.parametrize("deflated", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_12_bit_colour_tiff_gives_the_picture(order, deflated):
    write_deep_tiff("a.tif", scaled(PICTURE, 4095), order, deflated)
    assert (read() == PICTURE).all()


@pytest.mark.parametrize(("dtype", "white"), [("i4", 255), ("i4", 4095), ("f4", 255)])
def test_32_bit_tiff_gives_the_picture(dtype, white):
    Image.fromarray(scaled(GREY[..., 0], white).astype(dtype)).save("a.tif")
    assert (read() == GREY).all()


def test_dark_image_keeps_the_depth_of_its_set():
    write_deep_png("a.png", np.full((4, 4, 1), 1023))
    write_deep_png("b.png", scaled(PICTURE, 4095))
    assert (read() == 64).all()


@pytest.mark.parametrize(("black", "white"), [(0, 3000), (-1024, 3071), (0, 100_000)])
def test_unclear_range_stops_until_it_is_given(black, white):
    Image.fromarray((black + scaled(GREY[..., 0], white - black)).astype("i4")).save("a.tif")
    for unclear in (read, lambda: decode("a.tif")):
        with pytest.raises(InputError, match=rf"a\.tif.* to {white}.*--data\.pixel_range"):
            unclear()
    assert (read(pixel_range=(black, white)) == GREY).all()


def test_one_hot_pixel_does_not_make_12_bits_pass_for_16():
    values = scaled(np.tile(PICTURE, (4, 4, 1)), 4095)
    values[0, 0] = 65535
    write_deep_png("a.png", values)
    with pytest.raises(InputError, match="pixel_range"):
        read()


@pytest.mark.parametrize("band", [PICTURE[::-1, :, 0], 0, 90], ids=["infrared", "zero", "flat"])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_fourth_band_stops_until_its_meaning_is_given(name, band):
    Image.fromarray(np.dstack([PICTURE, np.full((24, 32), band, np.uint8)])).save(name)
    with pytest.raises(InputError, match=r"--data\.alpha ignore"):
        read()
    assert (read(alpha="ignore") == PICTURE).all()
    assert read(alpha="white").mean() > PICTURE.mean() + 50


def test_cut_out_is_laid_on_white_unasked():
    alpha = np.repeat(np.array([0] * 15 + [128] + [255] * 16, np.uint8)[None], 24, axis=0)
    Image.fromarray(np.dstack([PICTURE, alpha])).save("a.png")
    assert (read()[:, :15] == 255).all()
    assert (read()[:, 16:] == PICTURE[:, 16:]).all()


def test_run_on_deep_images_predicts_as_on_their_8_bit_originals(source_folder, target_images):
    Path("deep").mkdir()
    for number, image in enumerate(load_images(target_images)[0]):
        write_deep_png(f"deep/{number:02}.png", scaled(image.permute(1, 2, 0).numpy(), 3000))
    options = {"model.source": source_folder, "report": False}
    run("predict", target_images, "plain", **options)
    run("predict", "deep", "run", **options, **{"data.pixel_range": [0, 3000]})
    assert [r["confidence"] for r in predictions("run")] == [
        r["confidence"] for r in predictions("plain")
    ]


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_is_read_without_its_end_marker_but_not_without_pixels(progressive):
    Image.fromarray(PICTURE).save("a.jpg", progressive=progressive)
    whole, content = decode("a.jpg"), Path("a.jpg").read_bytes()
    for lost in (1, 2):
        Path("a.jpg").write_bytes(content[:-lost])
        assert torch.equal(decode("a.jpg"), whole)
    Path("a.jpg").write_bytes(content[:-30])
    with pytest.raises(InputError, match="Cannot read"):
        decode("a.jpg")


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_every_orientation_is_turned_as_pillow_turns_it(name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PICTURE).save(name, exif=exif)
    with Image.open(name) as image:
        assert np.array_equal(read(name), ImageOps.exif_transpose(image))


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.binary(max_size=40), st.sampled_from([b"", b"II*\0\x08\0\0\0", b"MM\0*\0\0\0\x08"]))
def test_odd_exif_data_does_not_cost_the_picture(tmp_path_factory, junk, start):
    file = tmp_path_factory.mktemp("exif") / "a.png"
    Image.fromarray(PICTURE).save(file, exif=b"Exif\0\0" + start + junk)
    assert int(decode(file).sum()) == PICTURE.sum()


def test_pil_image_and_array_give_what_their_file_gives_and_stay_unchanged():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PICTURE).resize((320, 240)).save("a.jpg", exif=exif)
    with Image.open("a.jpg") as unread:
        assert torch.equal(decode(unread, 16), decode("a.jpg", 16))
        assert torch.equal(decode(unread.convert("RGB")), decode(Path("a.jpg")))
        assert unread.size == (320, 240)
    in_memory = Image.open(io.BytesIO(Path("a.jpg").read_bytes()))
    assert torch.equal(decode(in_memory), decode("a.jpg"))
    assert (decode(GREY[..., 0] / 255).permute(1, 2, 0).numpy() == GREY).all()


def test_fingerprint_sees_any_edit_in_place_and_no_mere_copy(monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_NS", -(10**12))  # As if the files were old.
    paths = [f"{number}.bmp" for number in range(2100)]
    for path in paths:
        Path(path).write_bytes(b"same size")
    images = ImageSet(paths, [None] * len(paths))
    before = images.fingerprint()
    shutil.move(shutil.copyfile(paths[5], "copy"), paths[5])
    assert images.fingerprint() == before
    times = os.stat(paths[1])
    Path(paths[1]).write_bytes(b"same sizE")
    os.utime(paths[1], ns=(times.st_atime_ns, times.st_mtime_ns))
    assert images.fingerprint() != before


def test_workers_get_no_cached_pixels_and_batches_stay_the_same(model, target_images, monkeypatch):
    sizes, make_loader = [], loader.DataLoader

    def measured(reader, **options):
        sizes.append(len(pickle.dumps(reader)))
        return make_loader(reader, **options)

    monkeypatch.setattr(loader, "DataLoader", measured)
    cache = ImageCache(1)
    cache.free = 20 * 16 * 16 * 3  # One batch and a part of the next.
    stream = ImageLoader(find_images(target_images), 16, False, cache=cache)
    stream.bind(model, Ranks(), torch.device("cpu"))
    for _ in range(2):
        batches = torch.cat([batch.images for batch in stream])
        assert torch.equal(batches, load_images(target_images)[0])
    assert cache.free == 0
    assert sizes[1] <= sizes[0]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_workers_are_counted_from_the_cores_that_the_process_may_use(model, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    stream = ImageLoader(ImageSet([], [])).bind(model, Ranks(), torch.device("cuda"))
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert stream._workers(10_000) == 0
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere workers are spawned.")
def test_workers_do_not_run_the_users_script_again(source_folder, target_images):
    Path("script.py").write_text(
        "import sys, torch, sfda.data as data, sfda._utils.ranks as ranks, sfda\n"
        "stream = data.ImageLoader(data.find_images(sys.argv[2]), 16, num_workers=1)\n"
        "stream.bind(sfda.SourceModel.load(sys.argv[1]), ranks.Ranks(), torch.device('cpu'))\n"
        "print(sum(len(batch.ids) for batch in stream))\n"
    )
    printed = subprocess.check_output([sys.executable, "script.py", source_folder, target_images])
    assert int(printed) == len(find_images(target_images))

"""A round of labelling: a page, an empty sheet, and copies of the images to sort by hand."""

import base64
import hashlib
import io
import itertools
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import jinja2
import torch
from PIL import Image

from sfda._utils.errors import InputError, check_choice, check_range
from sfda._utils.files import atomic_write, write_text
from sfda.data import ImageSet
from sfda.labelling.finished_run import Entry, FinishedRun
from sfda.labelling.selection import choose
from sfda.labelling.sheet import empty_sheet, read_sheet
from sfda.labelling.verdict import draw_order, sample_labels
from sfda.types import UNKNOWN

Purpose = Literal["learn", "verdict"]

PAGE, SHEET, COPIES = "index.html", "labels.csv", "images"
MOST_IMAGES = 2000
THUMBNAIL_SIDE = 512
_COPY = re.compile(r"\d{4}\.\w+")


class Round(NamedTuple):
    folder: Path
    size: int
    earlier: list[str]  # The filled-in sheets that this round adds to.


def review(
    run: FinishedRun, count: int, purpose: Purpose = "learn", sheets: Sequence[str] = ()
) -> Round:
    """Write a round to ``review/`` or, if someone has worked there, to ``review-2/`` and so on.

    Args:
        run: Whose images to label.
        count: How many.
        purpose: The most useful images to learn from, or a random sample for a verdict.
        sheets: Sheets of earlier rounds that were saved outside their folders.
    """
    check_range("count", count, 1, MOST_IMAGES)
    check_choice("purpose", purpose, Purpose)
    earlier = {}
    for number in itertools.count(1):
        folder = run.folder.path / ("review" if number == 1 else f"review-{number}")
        if _is_untouched(folder):
            break
        for sheet in sorted(folder.iterdir()) if folder.is_dir() else ():
            with suppress(InputError):  # Not every file that someone put there is a sheet.
                if sheet.name != PAGE and not sheet.name.startswith("."):
                    earlier[str(sheet)] = run.entries(sheet)
    earlier |= {sheet: run.entries(sheet) for sheet in sheets}
    filled = {name: own for name, own in earlier.items() if any(r and text for _, r, text in own)}
    rows, used = (_to_learn if purpose == "learn" else _to_judge)(run, count, filled)
    paths = list({run.paths[row]: row for row in rows}.items())  # A list may repeat an image.
    images = run.images([row for _, row in paths])
    _write(folder, [path for path, _ in paths], images, run.class_names, purpose)
    return Round(folder, len(images), used)


def _to_learn(
    run: FinishedRun, count: int, sheets: dict[str, list[Entry]]
) -> tuple[list[int], list[str]]:
    labelled = [row for row, label in enumerate(run.given) if label]
    labelled += [row for own in sheets.values() for _, rows, text in own if text for row in rows]
    if not (rows := choose(run.embeddings, count, torch.tensor(labelled)).tolist()):
        raise InputError("Every image of this run has a label already.")
    given = run.data_settings.get("labels") or []
    return rows, list(dict.fromkeys([*([given] if isinstance(given, str) else given), *sheets]))


def _to_judge(
    run: FinishedRun, count: int, sheets: dict[str, list[Entry]]
) -> tuple[list[int], list[str]]:
    order, done = draw_order(run), 0
    used: list[str] = []
    if not order:
        raise InputError("Adapting changed no prediction, so the gain is 0 without any label.")
    for name in sheets:
        with suppress(InputError):  # A sheet to learn from is no part of the sample.
            done = len(sample_labels(run, [e for sheet in (*used, name) for e in sheets[sheet]]))
            used.append(name)
    if done == len(order):
        raise InputError("Every changed prediction has a label already. Run `sfda verdict`.")
    return order[done : done + count], used


def _is_untouched(folder: Path) -> bool:
    """Whether a folder holds nothing but what a round wrote, as it was written."""
    if not folder.is_dir():
        return not folder.exists()
    sheet, copies = folder / SHEET, folder / COPIES
    names = {file.name for file in folder.glob("[!.]*")}
    if names - {PAGE, SHEET, COPIES} or not all(
        file.is_file() and _COPY.fullmatch(file.name) for file in copies.glob("[!.]*")
    ):
        return False
    with suppress(InputError):
        return not sheet.exists() or sheet.read_bytes() == empty_sheet(
            [path for path, _ in read_sheet(sheet)]
        )
    return False


def _write(
    folder: Path, paths: list[str], images: ImageSet, class_names: list[str], purpose: Purpose
) -> None:
    cards = []
    for index, path in enumerate(paths):
        thumbnail = _thumbnail(images, index)
        # What was typed is kept under this key, so it never shows up under another picture.
        key = hashlib.sha256(ascii((path, class_names)).encode() + thumbnail).hexdigest()[:24]
        cards.append({"path": path, "key": key, "jpeg": base64.b64encode(thumbnail).decode()})
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    names = list(dict.fromkeys([*class_names, UNKNOWN]))
    page = templates.get_template("page.html").render(cards=cards, names=names, purpose=purpose)
    write_text(folder / PAGE, page.encode(errors="replace").decode())
    with atomic_write(folder / SHEET) as file:
        file.write(empty_sheet(paths))
    for copy in (folder / COPIES).glob("[!.]*"):
        copy.unlink()
    (folder / COPIES).mkdir(exist_ok=True)
    for number, path in enumerate(images.paths, start=1):
        if os.path.isfile(path):
            shutil.copyfile(path, folder / COPIES / f"{number:04}{Path(path).suffix}")


def _thumbnail(images: ImageSet, index: int) -> bytes:
    pixels = images.read(index, THUMBNAIL_SIDE).permute(1, 2, 0).contiguous()
    image, content = Image.fromarray(pixels.numpy()), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(content, "JPEG", quality=90, subsampling=0)
    return content.getvalue()

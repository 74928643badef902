"""``sfda inspect``: what a run would read from a path."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sfda._utils.errors import InputError, abbreviate
from sfda.cli.commands import CommandParser, model_options, numbers

if TYPE_CHECKING:
    from sfda.data import ImageSet


def main(command: str, args: list[str]) -> None:
    parser = CommandParser(command)
    parser.add_argument("path", help="Anything that --data.path takes.")
    parser.add_argument("--model", "--model.source", help="A model to match the classes with.")
    parser.add_argument("--quick", action="store_true", help="Do not open the images.")
    parser.add_setting("data.root", help="Where a list's images are, if not beside it.")
    parser.add_class_order("data.class_order", "What numbered labels or folders stand for")
    parser.add_setting("data.label_column", help="The title of a table's labels.")
    parser.add_setting("data.labelled", choices=["true", "false"], help="Are folders classes?")
    parser.add_setting("data.pixel_range", type=numbers, help="Black and white: '[0,4095]'.")
    parser.add_setting("data.alpha", choices=["white", "ignore"], help="For a fourth band.")
    parser.add_setting("data.severity", type=int, default=5, help="Of a CIFAR corruption.")
    parser.add_model_options()
    options = parser.parse_args(args)

    from sfda.data import PixelFormat, find_images
    from sfda.models import import_model

    reading = options.root, options.class_order, options.severity, options.label_column
    images = find_images(options.path, *reading, labelled=options.labelled != "false")
    known = options.model and import_model(options.model, **model_options(options)).class_names
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    _print_classes(console, images, known)
    if not options.quick:
        _print_files(console, images.settled(PixelFormat(options.pixel_range, options.alpha)))


def _print_classes(console: Console, images: ImageSet, known: list[str] | None) -> None:
    from sfda.data.names import is_placeholder, match_classes

    counts, names = Counter(images.classes), images.class_names
    matches = match_classes(names, known or [])
    if names:
        table = Table("Class", "Images", *["In the model"] * bool(known), box=box.SIMPLE_HEAD)
        for name in names:
            other = "(no label)" if is_placeholder(name) else "(unknown)"
            place = [known[matches[name]] if name in matches else other] if known else []
            table.add_row(*map(Text, [_printable(name), str(counts[name]), *place]))
        console.print(table)
    console.print(f"{len(images)} images in {len(names)} classes, {counts[None]} without a label.")
    if images.numbered:
        console.print("The labels are bare numbers. If they are indices, give --data.class_order.")
    if known and names:
        absent = [name for index, name in enumerate(known) if index not in matches.values()]
        new = len(images.mismatches(known).unknown_classes)
        console.print(f"Classes shared with the model: {len(matches)}. Unknown to it: {new}.")
        console.print(f"Its classes without images: {abbreviate(absent, 10) or 'none'}.")


def _print_files(console: Console, images: ImageSet) -> None:
    def size_or_failure(index: int) -> tuple[int, int] | str:
        try:
            _, height, width = images.read(index).shape
        except InputError as error:
            return str(error)
        return width, height

    sizes: Counter[tuple[int, int]] = Counter()
    with ThreadPoolExecutor(4) as pool:
        for start in range(0, len(images), 256):  # In parts, so that Ctrl-C need not wait.
            for result in pool.map(size_or_failure, range(len(images))[start : start + 256]):
                if isinstance(result, str):
                    console.print(_printable(result), style="yellow")
                else:
                    sizes[result] += 1
    usual = (f"{width}×{height} ({count})" for (width, height), count in sizes.most_common())
    console.print(
        f"{len(images) - sizes.total()} unreadable. Sizes: {abbreviate(usual, 3) or 'none'}."
    )


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)

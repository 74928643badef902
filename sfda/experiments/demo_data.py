"""A real domain shift that needs no download: printed digits, then handwritten ones."""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIZE = 32
FONTS = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSans-Oblique",
    "DejaVuSansMono",
    "DejaVuSerif",
    "DejaVuSerif-Italic",
    "STIXGeneral",
    "STIXGeneralItalic",
    "cmr10",
    "cmss10",
    "cmtt10",
)


def write_printed_digits(folder: Path, digits: str = "0123456789", per_class: int = 300) -> None:
    """Render class folders from the fonts that matplotlib ships."""
    random = np.random.default_rng(0)
    shipped = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    fonts = [ImageFont.truetype(shipped / f"{name}.ttf", 48) for name in FONTS]
    for digit in digits:
        (folder / digit).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            image = _render(digit, fonts[index % len(fonts)], random)
            image.save(folder / digit / f"{index:04}.png")


def write_handwritten_digits(folder: Path, digits: str = "0123456789") -> None:
    """Write scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI) as class folders."""
    from sklearn.datasets import load_digits

    data = load_digits()
    for index, (pixels, digit) in enumerate(zip(data.images, map(str, data.target), strict=True)):
        if digit in digits:
            (folder / digit).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
            image.resize((SIZE, SIZE), Image.Resampling.BILINEAR).save(
                folder / digit / f"{index:04}.png"
            )


def _render(digit: str, font: ImageFont.FreeTypeFont, random: np.random.Generator) -> Image.Image:
    canvas = Image.new("L", (80, 80))
    stroke = int(random.integers(0, 3))
    ImageDraw.Draw(canvas).text((40, 40), digit, 255, font, "mm", stroke_width=stroke)
    canvas = canvas.rotate(random.uniform(-12, 12), Image.Resampling.BILINEAR)
    glyph = canvas.crop(canvas.getbbox())
    height = int(random.integers(26, SIZE + 1))
    width = min(SIZE, round(height * glyph.width / glyph.height * random.uniform(0.8, 1.2)))
    left = np.clip((SIZE - width) // 2 + random.integers(-2, 3), 0, SIZE - width)
    image = Image.new("L", (SIZE, SIZE))
    image.paste(glyph.resize((width, height)), (int(left), int(random.integers(SIZE - height + 1))))
    return image

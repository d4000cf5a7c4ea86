"""Reads folders of images as cameras and editors save them."""

from pathlib import Path

from PIL import Image, ImageOps
from training import InputError

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def find_images(folder: Path) -> list[Path]:
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise InputError(f"{folder} is not a folder with images ({', '.join(sorted(SUFFIXES))})")
    return found


def read_image(path: Path, background: str = "white") -> Image.Image:
    """Return an upright RGB image, with what is transparent laid over a background."""
    try:
        image = ImageOps.exif_transpose(Image.open(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from None
    if image.mode.startswith("I"):
        # Pillow would clip sixteen bits to eight. Rounding up keeps a mask's labels above zero.
        image = image.convert("I").point(lambda value: value / 257 + 0.99)
    canvas = Image.new("RGBA", image.size, background)
    return Image.alpha_composite(canvas, image.convert("RGBA")).convert("RGB")

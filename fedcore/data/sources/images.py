"""Image files as one array."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedcore.data import limits
from fedcore.errors import InvalidInput, MissingExtra
from fedcore.settings.checks import whole_number

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
# Pillow would hand some other formats to external programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)
_LONGEST_SIDE = 128


class ImageForm(msgspec.Struct, frozen=True):
    """What is left at None follows from the images."""

    size: tuple[int, int] | None = None
    """Height and width."""
    colour: bool | None = None

    @classmethod
    def of_size(cls, size: int | Sequence[int] | None) -> Self:
        if size is None:
            return cls()
        sides = list(size) if isinstance(size, list | tuple) else [size, size]
        if len(sides) != 2:
            raise InvalidInput(f"image_size is {size!r}; give one number, or height and width.")
        height, width = (whole_number("image_size", side, at_least=1) for side in sides)
        return cls((height, width))

    @classmethod
    def of_shape(cls, shape: tuple[int, ...]) -> Self:
        """The form that gives arrays of this shape, if there is one."""
        is_image = len(shape) == 2 or shape[2:] == (3,)
        return cls((shape[0], shape[1]), len(shape) == 3) if is_image else cls()


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def find_images(path: Path) -> list[Path]:
    """The image, or those in the folder at any depth, in order and without hidden ones."""
    if not path.is_dir():
        return [path] if is_image(path) else []
    found: list[Path] = []
    seen, folders = set(), [path]
    while folders:
        if (real := (folder := folders.pop()).resolve()) not in seen:  # Links may form a loop.
            seen.add(real)
            entries = [e for e in sorted(folder.iterdir()) if not e.name.startswith((".", "__"))]
            found += filter(is_image, entries)
            folders += [entry for entry in entries if not is_image(entry) and entry.is_dir()]
    return sorted(found)


def read_images(paths: Sequence[Path], form: ImageForm, notes: list[str]) -> NDArray[Any]:
    """Upright, of one size, and with the colours last. All sizes are checked before any is read."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise MissingExtra.of("Reading images", "tables") from None
    sizes, modes = zip(*map(_size_and_mode, paths), strict=True)
    deep = [mode.startswith(("I", "F")) for mode in modes]
    if any(deep) and (form.colour or not all(deep)):
        raise InvalidInput(
            f"{paths[deep.index(True)]} has more than 8 bits a pixel, and other images have 8. "
            "Save them all alike."
        )
    colour = form.colour
    if colour is None:
        colour = not any(deep) and not {"1", "L", "LA"}.issuperset(modes)
    height, width = form.size or _common_size(sizes, notes)
    shape = (len(paths), height, width, *[3] * colour)
    what = f"{len(paths):,} images of {height:,} x {width:,} (see `image_size`)"
    limits.check_bytes(what, 4 * len(paths) * height * width * (3 if colour else 1))

    x = np.empty(shape, np.float32 if any(deep) else np.uint8)
    for number, path in enumerate(paths):
        with _opened(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode == "P":  # Going straight to RGB warns of a palette's transparency.
                upright = upright.convert("RGBA")
            plain = upright.convert("F" if any(deep) else "RGB" if colour else "L")
            x[number] = plain.resize((width, height), Image.Resampling.BILINEAR)
    return x


def _common_size(sizes: Sequence[tuple[int, int]], notes: list[str]) -> tuple[int, int]:
    if len(set(sizes)) == 1:
        return sizes[0]
    middle = np.median(sizes, axis=0)
    height, width = np.ceil(middle * min(1, _LONGEST_SIDE / middle.max())).astype(int).tolist()
    notes.append(f"The images differ in size, so all became {height} x {width}; see `image_size`.")
    return height, width


def _size_and_mode(path: Path) -> tuple[tuple[int, int], str]:
    with _opened(path) as image:
        if image.height * image.width > limits.MAX_PIXELS:
            raise _too_large(path)
        # To find a PNG's orientation, Pillow would decode it.
        turned = image.format != "PNG" and image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE
        return image.size if turned else image.size[::-1], image.mode


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except InvalidInput:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(path) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InvalidInput(
            f"{path} cannot be read as an image ({error}). Copy it again, or remove it."
        ) from None


def _too_large(path: Path) -> InvalidInput:
    return InvalidInput(
        f"{path} has more than {limits.MAX_PIXELS:,} pixels, which is the limit. Scale it down."
    )

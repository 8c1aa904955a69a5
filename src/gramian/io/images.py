"""Images, alone or in folders, as channels-first arrays in [0, 1]."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gramian.errors import DataError, FileError, listing
from gramian.io.dataset import Dataset
from gramian.io.files import PathLike, atomic_write, reading
from gramian.runtime.arguments import Array
from gramian.runtime.memory import require_memory
from gramian.runtime.progress import progress

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def read_image(path: PathLike, *, grey: bool = False) -> Array:
    """An image as (1, height, width) if it is grey or `grey` is set, else (3, height, width). Alpha is dropped."""
    with reading(path) as file:
        try:
            with Image.open(file) as stored:
                image = ImageOps.exif_transpose(stored)
                if image.mode[0] in "IF":
                    return np.asarray(image, np.float64)[None] / (1 if image.mode == "F" else 65535)
                pixels = np.asarray(image.convert("L" if grey or image.mode in ("1", "L", "LA") else "RGB"))
        except (Image.UnidentifiedImageError, Image.DecompressionBombError, SyntaxError) as error:
            raise FileError(f"{file} is not an image that gramian reads: {error}") from None
    return np.ascontiguousarray(np.atleast_3d(pixels).transpose(2, 0, 1)) / 255


def write_image(path: PathLike, pixels: Array) -> None:
    """Write a (height, width) or channels-first image in the format that the suffix names, atomically."""
    form = Image.registered_extensions().get(Path(path).suffix.lower())
    if form not in Image.SAVE:
        raise FileError(f"Cannot tell an image format from the name {path}. End it with .png or .jpg.")
    levels = np.round(np.clip(pixels, 0, 1) * 255).astype(np.uint8).reshape(-1, *pixels.shape[-2:])
    with atomic_write(path) as file:
        Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0)).save(file, form)


def read_image_folder(folder: Path) -> Dataset:
    """Every image below `folder`, by name. Where all lie in subfolders, the subfolder's name is the label."""
    names = sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    names = [name for name in names if not any(part.startswith((".", "__MACOSX")) for part in name.parts)]
    images = [name for name in names if name.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise DataError(f"The folder {folder} holds no images ({', '.join(IMAGE_SUFFIXES)}).")
    notes = []
    if others := [name for name in names if name.suffix.lower() not in IMAGE_SUFFIXES]:
        notes.append(f"Passed over files that are not images: {listing(others)}.")
    size = read_image(folder / images[0]).shape[1:]
    need = 8 * 3 * 2 * len(images) * size[0] * size[1]
    require_memory(need, f"Reading {len(images):,} images", "Use fewer or smaller images.")
    pixels = []
    with progress("Reading images", len(images)) as advance:
        for name in images:
            pixels.append(read_image(folder / name))
            if (found := pixels[-1].shape[1:]) != size:
                raise DataError(
                    f"In {folder}, {name} is {found[1]}x{found[0]} pixels but {images[0]} is {size[1]}x{size[0]}. "
                    "Resize the images to one size."
                )
            advance(1)
    if len({len(image) for image in pixels}) > 1:
        notes.append("Repeated the one channel of the grey images, to match the coloured ones.")
        pixels = [np.broadcast_to(image, (3, *size)) for image in pixels]
    loose = [name for name in images if len(name.parts) == 1]
    if loose and len(loose) < len(images):
        notes.append(f"Took no labels from the subfolders, since {loose[0]} is in none of them.")
    labels = None if loose else np.array([name.parts[0] for name in images])
    return Dataset(str(folder), np.stack(pixels), labels, (), None if loose else "subfolder", tuple(notes))

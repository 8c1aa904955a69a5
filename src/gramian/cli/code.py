"""`gramian code`: sparse codes of a table's rows, or of an image."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gramian.cli import common

if TYPE_CHECKING:
    from gramian.io.dataset import Dataset
    from gramian.sparse.codes import SparseCodes


def command(
    data: Annotated[Path, typer.Argument(metavar="DATA", help=f"{common.DATA_HELP} Or one image.")],
    dictionary: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A table or .npy file with one atom per column, or of filters.  "
            "[default: cosines for an image; learned for a table]",
        ),
    ] = None,
    learn: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="ATOMS", help="Learn this many atoms.  [default: twice a table's columns]"
        ),
    ] = None,
    potential_weight: Annotated[
        float, typer.Option(metavar="WEIGHT", help="Above 0, learning keeps the atoms apart.")
    ] = 0.0,
    penalty: Annotated[
        float,
        typer.Option(
            metavar="WEIGHT",
            help="Of the l1 norm: higher gives fewer atoms and more error. Pixels run from 0 to 1.",
        ),
    ] = 0.1,
    nonnegative: Annotated[bool, typer.Option("--nonnegative", help="Allow no negative code.")] = False,
    tol: Annotated[
        float,
        typer.Option(metavar="SHARE", help="How far from optimal a code may be, as a share of 1/2 |x|^2."),
    ] = 1e-6,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="threshold, proximal_gradient or accelerated.  [default: solve exactly]"
        ),
    ] = None,
    iterations: Annotated[
        int | None, typer.Option(metavar="N", help="Most steps of a method that takes steps.")
    ] = None,
    convolutional: Annotated[
        bool, typer.Option("--convolutional", help="Code whole images in filters, not patch by patch.")
    ] = False,
    size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Side of a patch or filter.  [default: 8]")
    ] = None,
    stride: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Step between patches.  [default: half the size]")
    ] = None,
    color: Annotated[bool, typer.Option("--color", help="Keep an image's colours.")] = False,
    label: common.Label = None,
    ignore: common.Ignore = None,
    header: common.Header = None,
    decimal: common.Decimal = None,
    rows: common.Rows = None,
    seed: common.Seed = 0,
    out: Annotated[Path | None, common.output_file("--output", "Write the codes as .csv or .npy.")] = None,
    save_dictionary: Annotated[
        Path | None, common.output_file("--save-dictionary", "Write the dictionary as .csv or .npy.")
    ] = None,
    reconstruction: Annotated[
        Path | None,
        common.output_file("--reconstruction", "Write what the codes give back: an image, .csv or .npy."),
    ] = None,
    save: common.Save = None,
    html: common.Html = None,
    as_json: common.Json = False,
) -> None:
    """Write each row of a table, or an image, as a sum of a few patterns, and prove the choice optimal.

    The patterns are the atoms of a dictionary, and a row's weights on them are its sparse code.

    \b
    Examples:
      gramian code digits.csv --label digit --learn 100 --penalty 5 --output codes.csv
      gramian code photo.png --penalty 0.05 --reconstruction rebuilt.png
    """
    from gramian.cli.code_signals import as_patches, as_rows, as_whole_images
    from gramian.io.dataset import Dataset
    from gramian.io.images import IMAGE_SUFFIXES, read_image, write_image
    from gramian.io.writing import write_array
    from gramian.runtime.arguments import one_of, real_number
    from gramian.sparse.coding import METHODS, sparse_code
    from gramian.sparse.conv_coding import METHODS as CONV_METHODS
    from gramian.sparse.conv_coding import conv_sparse_code

    is_image = data.suffix.lower() in IMAGE_SUFFIXES
    learning = dictionary is None and (learn is not None or not (is_image or convolutional))
    common.refuse(dictionary and learn, "--dictionary and --learn each give the atoms. Drop one of them.")
    common.refuse(potential_weight and not learning, "--potential-weight needs --learn.")
    common.refuse(stride and (convolutional or not is_image), "--stride is for the patches of one image.")
    common.refuse(size and not (is_image or convolutional), "--size is for an image, or for --convolutional.")
    common.refuse(color and not is_image, "--color is for one image; folders and arrays keep their channels.")
    common.refuse(
        is_image and (label or ignore or rows), f"{data} is one image, and has no columns or rows to choose."
    )
    real_number(tol, "--tol", above=0)
    if method is not None:
        one_of(method, "method", CONV_METHODS if convolutional else METHODS)
    shaped = (".npy",) if convolutional else (".csv", ".npy")
    common.require_suffix(out, (".csv", ".npy"))
    common.require_suffix(save_dictionary, shaped)
    common.require_suffix(reconstruction, (*IMAGE_SUFFIXES, ".npy") if is_image else shaped)

    given = None if dictionary is None else common.load_data(dictionary)
    atoms = None if given is None else given.x
    if is_image:
        changes = [] if color else ["Took it in grey"]
        pixels = read_image(data, grey=not color, notes=changes)
        read = Dataset(str(data), pixels[None], notes=tuple(f"{change}." for change in changes))
    else:
        read = common.load_data(data, label, ignore, header, decimal, rows)
    if convolutional:
        signals = as_whole_images(read.x, size, atoms)
    else:
        signals = as_patches(read.x[0], size, stride, atoms) if is_image else as_rows(read.x)

    settings: dict[str, Any] = {"penalty": penalty, "nonnegative": nonnegative}
    if learning:
        learned = signals.learn(
            learn or 2 * signals.x[0].size, potential_weight=potential_weight, seed=seed, **settings
        )
        atoms = learned.dictionary
        unused = f" {learned.unused:,} went unused." if learned.unused else ""
        source = f"Learned the atoms from this data.{unused}"
    elif atoms is None:
        atoms, source = signals.cosines(), "The atoms are cosines."
    else:
        source = " ".join([f"The atoms are from {dictionary}.", *(given.notes if given else ())])
    settings |= {
        key: value for key, value in (("method", method), ("iterations", iterations)) if value is not None
    }
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the result says it too
        fit = (conv_sparse_code if convolutional else sparse_code)(signals.x, atoms, tol=tol, **settings)

    def write_rebuilt(path: Path) -> None:
        rebuilt = signals.restore(fit.reconstruct())
        if path.suffix.lower() in IMAGE_SUFFIXES:
            write_image(path, rebuilt)
        else:
            write_array(path, rebuilt, "column", read.columns)

    common.write(out, lambda path: _write_codes(path, fit, read))
    common.write(save_dictionary, lambda path: write_array(path, atoms, "atom"))
    common.write(reconstruction, write_rebuilt)
    common.emit(fit, as_json, html, save, replace(read, notes=(*read.notes, *signals.notes, source)))


def _write_codes(path: Path, fit: "SparseCodes", read: "Dataset") -> None:
    """A table has a row per signal, with its label; or, for whole images, a row per non-zero code."""
    from gramian.io.writing import write_array, write_table
    from gramian.runtime.progress import tracked

    codes = fit.codes
    if path.suffix.lower() == ".csv" and codes.ndim > 2:
        places = codes.nonzero()
        rows = zip(*(column.tolist() for column in (*places, codes[places])), strict=True)
        write_table(
            path, ["image", "filter", "row", "column", "value"], tracked("Writing", rows, len(places[0]))
        )
    elif path.suffix.lower() == ".csv" and read.y is not None and read.y.ndim == 1:
        names = [str(read.label), *(f"atom_{j}" for j in range(codes.shape[1]))]
        write_table(
            path,
            names,
            ([y, *row.tolist()] for y, row in zip(read.y.tolist(), tracked("Writing", codes), strict=True)),
        )
    else:
        write_array(path, codes, "atom")

"""Named arrays in .npz files. Nothing is pickled or unpickled."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.errors import ShardwrightError


def read_arrays(path: Path) -> dict[str, Any]:
    """The arrays in a file that `numpy.savez` wrote."""
    if not path.is_file():
        raise ShardwrightError(f"{path} does not exist, or is not a file. Give an .npz file.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ShardwrightError(
            f"cannot read {path} as an .npz file: {str(error).rstrip('.')}. "
            "Write it with numpy.savez(path, name=array, ...), from arrays of numbers or of str."
        ) from None


def write_arrays(path: Path, values: Mapping[str, Any]) -> None:
    """Write arrays under any names. Element `i` of a sequence is stored as `name.i`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in values.items():
            listed = isinstance(value, list)
            for index, item in enumerate(value if listed else [] if value is None else [value]):
                array = np.asarray(item)
                entry = zipfile.ZipInfo(f"{name}.{index}.npy" if listed else f"{name}.npy")
                with archive.open(entry, "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, _storable(array), allow_pickle=False)


def _storable(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """NumPy's format knows neither objects nor bfloat16 and the like, which float32 holds."""
    if array.dtype == object:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array

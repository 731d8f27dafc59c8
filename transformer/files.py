"""Outputs that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.errors import ShardwrightError

PathLike = str | os.PathLike[str]
MANIFEST = "manifest.json"


def check_output(path: PathLike, *, force: bool) -> None:
    """Refuse a path that is taken, unless `force` is given and it is a file or a partition."""
    path = Path(path)
    if not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir())):
        return
    if path.is_dir() and not _is_partition(path):
        raise ShardwrightError(
            f"{path} is a folder that holds something other than a partition, and is never "
            "replaced. Choose another output path."
        )
    if not force:
        raise ShardwrightError(
            f"{path} already exists. Choose another output path, or replace it with --force."
        )


def _is_partition(folder: Path) -> bool:
    others = [entry for entry in folder.iterdir() if entry.name != MANIFEST]
    return (
        (folder / MANIFEST).is_file()
        and bool(others)
        and all(e.is_dir() and e.name.removeprefix("device_").isdigit() for e in others)
    )


@contextmanager
def staged(path: PathLike, *, force: bool = True) -> Iterator[Path]:
    """Yield a draft path for a file or folder, and move it to `path` if the block succeeds.

    The draft has the final name, in a hidden folder beside `path`. Files written next to it (a
    model's data) are moved too, before it.
    """
    check_output(path, force=force)
    target = Path(os.path.abspath(path))  # noqa: PTH100  # a link is replaced, not followed
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".shardwright-", dir=target.parent))
        try:
            draft = scratch / "new" / target.name
            draft.parent.mkdir()
            yield draft
            companions = sorted(set(draft.parent.iterdir()) - {draft})
            for companion in companions:
                check_output(target.with_name(companion.name), force=force)
            for companion in companions:
                companion.replace(target.with_name(companion.name))
            _swap(draft, target, scratch / "old")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise ShardwrightError(f"cannot write {path}: {error.strerror or error}.") from error


def _swap(draft: Path, target: Path, aside: Path) -> None:
    if not os.path.lexists(target) or not (draft.is_dir() or target.is_dir()):
        draft.replace(target)
        return
    try:
        target.rename(aside)
        draft.rename(target)
    finally:
        if not os.path.lexists(target):
            aside.rename(target)

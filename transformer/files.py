"""Outputs that appear whole or not at all, and never in the place of an input."""

import fcntl
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwright.errors import ShardwrightError

PathLike = str | os.PathLike[str]
MANIFEST = "manifest.json"

_OURS = re.compile(r"manifest\.json|device_\d+(/(segment_\d+\.onnx|weights\.bin))?|.*\.DS_Store")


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
    if path.exists() and not (path.is_dir() or path.is_file()):
        raise ShardwrightError(f"{path} is not a regular file. Choose another output path.")
    if not force:
        raise ShardwrightError(
            f"{path} already exists. Choose another output path, or replace it with --force."
        )


def _is_partition(folder: Path) -> bool:
    if not (folder / MANIFEST).is_file() or not any(folder.glob("device_*")):
        return False
    return all(_OURS.fullmatch(p.relative_to(folder).as_posix()) for p in folder.rglob("*"))


def with_data_files(model: Path) -> list[Path]:
    """A model's file, and those beside it that are named as its data would be."""
    beside = model.parent.glob(f"{glob.escape(model.stem)}*")
    return [model, *(path for path in beside if path.name.endswith(("data", ".bin")))]


def check_apart(output: PathLike, inputs: Iterable[PathLike | None]) -> None:
    """Refuse an output that is an input under any name, or holds one, or is part of one."""
    target = Path(output).resolve()
    for source in (Path(path).resolve() for path in inputs if path is not None):
        if source.is_relative_to(target) or (target.exists() and target.is_relative_to(source)):
            raise ShardwrightError(
                f"writing {output} would replace the input {source}. Choose another output path."
            )


@contextmanager
def staged(path: PathLike, *, force: bool = True) -> Iterator[Path]:
    """Yield a draft path for a file or folder, and move it to `path` if the block succeeds.

    The draft has the final name, in a hidden folder beside `path`. Files written next to it (a
    model's data) are moved too.
    """
    target = Path(os.path.abspath(path))  # noqa: PTH100  # a link is replaced, not followed
    try:
        check_output(path, force=force)
        target.parent.mkdir(parents=True, exist_ok=True)
        with _scratch(target) as scratch:
            draft = scratch / "new" / target.name
            draft.parent.mkdir()
            yield draft
            if draft.is_file() and target.is_dir():
                raise ShardwrightError(f"{path} is a folder. Give the path of a file.")
            companions = sorted(set(draft.parent.iterdir()) - {draft})
            for new in (*companions, draft):
                check_output(target.with_name(new.name), force=force)
            if companions or draft.is_dir():
                # No moment may show the old model beside the new data.
                (scratch / "old").mkdir()
                for old in (target, *(target.with_name(new.name) for new in companions)):
                    with suppress(FileNotFoundError):
                        old.rename(scratch / "old" / old.name)
            for new in (*companions, draft):
                new.replace(target.with_name(new.name))
    except OSError as error:
        raise ShardwrightError(f"cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def _scratch(target: Path) -> Iterator[Path]:
    """A locked folder for one write. One that nobody holds was left by a killed process."""
    prefix = f".{target.name[:40]}.shardwright-"
    for left in target.parent.glob(f"{glob.escape(prefix)}*/lock"):
        with suppress(OSError), left.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _clear(left.parent, target)
    scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    try:
        with (scratch / "unlocked").open("w") as lock:
            with suppress(OSError):  # Where there are no locks, nothing clears another's folder.
                fcntl.flock(lock, fcntl.LOCK_EX)
                (scratch / "unlocked").rename(scratch / "lock")
            yield scratch
    finally:
        _clear(scratch, target)


def _clear(scratch: Path, target: Path) -> None:
    """Remove a scratch folder. If its swap did not finish, first put back what it moved aside."""
    aside = sorted(scratch.glob("old/*"), reverse=True)
    if aside and not os.path.lexists(target.with_name(aside[-1].name)):
        for old in aside:
            old.replace(target.with_name(old.name))
    shutil.rmtree(scratch, ignore_errors=True)

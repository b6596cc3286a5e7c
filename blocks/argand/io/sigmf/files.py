"""Finding the recordings behind a path: a pair of files, a collection, or an archive of either."""

import json
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import msgspec

from argand.errors import ArgandError

META, DATA, COLLECTION = ".sigmf-meta", ".sigmf-data", ".sigmf-collection"
_ARCHIVES = (".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.zip")
_MAX_JSON_BYTES = 2**26
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)
"""What reading a broken archive raises."""


@dataclass(frozen=True)
class Entry:
    """A file on disk or in an archive.

    Attributes:
        path: the file on disk that holds it.
        find: the file of a given name that belongs with this one.
    """

    name: str
    size: int
    path: Path
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    find: Callable[[str], "Entry"]

    def read_json(self, kind: type[Any]) -> Any:
        """Parse the file as JSON, and check it against the msgspec type `kind`."""
        if self.size > _MAX_JSON_BYTES:
            raise ArgandError(f"{self.name} is over 64 MiB, too large for SigMF metadata")
        with self.open() as file:
            try:
                # The json module takes a byte order mark, and the bare NaN that GNU Radio writes.
                # Other tools write whole numbers as 2.0 or 1E+06.
                return msgspec.convert(json.load(file), kind, strict=False)
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                raise ArgandError(f"{self.name} is not valid SigMF: {error}") from None


class _Stream(msgspec.Struct):
    name: str


class _Streams(msgspec.Struct):
    streams: list[_Stream | tuple[str, str]] = msgspec.field(name="core:streams")


class _Collection(msgspec.Struct):
    collection: _Streams


def find_metadata(path: Path) -> list[Entry]:
    """The metadata file of each recording, in antenna order."""
    if path.name.endswith(_ARCHIVES):
        entries = _archive_entries(path)
        collections = [entry for entry in entries if entry.name.endswith(COLLECTION)]
        recordings = [entry for entry in entries if entry.name.endswith(META)]
        if not collections and len(recordings) != 1:
            raise ArgandError(
                f"{path} holds {len(recordings)} recordings and no collection to order them"
            )
        return _members(collections[0]) if collections else recordings
    if path.suffix == COLLECTION:
        return _members(on_disk(path))
    meta = path.with_suffix(META) if path.suffix in (META, DATA) else Path(f"{path}{META}")
    if path.suffix not in (META, DATA) and not meta.exists():
        problem = (
            f"is not a SigMF recording ({META}, {COLLECTION} or .sigmf); "
            "if it holds raw samples, give --datatype"
        )
        raise ArgandError(f"{path} {problem if path.exists() else 'does not exist'}")
    return [on_disk(meta)]


def _members(collection: Entry) -> list[Entry]:
    streams = collection.read_json(_Collection).collection.streams
    if not streams:
        raise ArgandError(f"{collection.name} lists no recordings")
    return [collection.find((s.name if isinstance(s, _Stream) else s[0]) + META) for s in streams]


def _leaves_folder(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name


def on_disk(path: Path) -> Entry:
    """The entry for an existing file. It can find others only within its folder."""

    def find(name: str) -> Entry:
        if _leaves_folder(name):
            raise ArgandError(f"{path} refers to {name}, which is outside its folder")
        return on_disk(path.parent / name)

    if not path.is_file():
        raise ArgandError(f"{path} does not exist")
    return Entry(str(path), path.stat().st_size, path, lambda: path.open("rb"), find)


def _archive_entries(path: Path) -> list[Entry]:
    """Members are streamed from the archive, never unpacked."""
    on_disk(path)
    is_zip = path.suffix == ".zip"
    try:
        if is_zip:
            with zipfile.ZipFile(path) as zipped:
                sizes = {member.filename: member.file_size for member in zipped.infolist()}
        else:
            with tarfile.open(path) as tar:
                members = {member.name: member for member in tar if member.isfile()}
            sizes = {name: member.size for name, member in members.items()}
    except DAMAGE as error:
        raise ArgandError(
            f"{path} is not a readable archive: {str(error).splitlines()[0]}"
        ) from None

    if outside := [name for name in sizes if _leaves_folder(name)]:
        raise ArgandError(f"{path} holds {outside[0]}, which is outside its folder")

    def entry(name: str) -> Entry:
        @contextmanager
        def open_member() -> Iterator[Any]:
            if is_zip:
                with zipfile.ZipFile(path) as zipped, zipped.open(name) as file:
                    yield file
            else:
                with tarfile.open(path) as tar:
                    yield tar.extractfile(members[name])

        def find(wanted: str) -> Entry:
            # A collection sits at the top of its archive, with its recordings in any folder.
            named = [other for other in sizes if PurePosixPath(other).name == wanted]
            beside = [
                other
                for other in named
                if PurePosixPath(other).parent == PurePosixPath(name).parent
            ]
            if not named:
                raise ArgandError(f"{path} does not hold {wanted}")
            return entry((beside or named)[0])

        return Entry(f"{path}/{name}", sizes[name], path, open_member, find)

    # macOS adds a hidden ._ twin of every file to the archives that it makes.
    return [entry(name) for name in sizes if not PurePosixPath(name).name.startswith("._")]

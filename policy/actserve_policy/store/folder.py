"""`Blobs` in a folder, which other processes and machines change at the same time."""

import contextlib
import errno
import os
import stat
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from actserve_policy.errors import BrokenBundle, NotFound, Unreachable
from actserve_policy.store.walking import walk_by_listing

ASIDE = ".aside-"
"""The prefix of temporary files. A killed writer can leave one behind, and deleting one is always safe."""
_WRITE_ATTEMPTS = 5
_NO_HARD_LINKS = errno.EPERM, errno.ENOTSUP, errno.ENOSYS


class FolderBlobs:
    remote = False

    def __init__(self, folder: str) -> None:
        self.location = os.path.abspath(folder)  # noqa: PTH100, links stay unresolved, as they may be changed
        self.listed = 0
        self._root = Path(self.location)
        self._identity: tuple[int, int] | None = None

    def get(self, key: str, max_bytes: int) -> bytes:
        with self._reading(key) as path:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise BrokenBundle(f"{key} is no plain file")
            if status.st_size > max_bytes:
                raise BrokenBundle(f"{key} is larger than the limit of {max_bytes // 2**20} MiB")
            return path.read_bytes()

    def get_end(self, key: str, count: int) -> bytes:
        with self._reading(key) as path, path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - count))
            return file.read()

    def written(self, key: str) -> datetime:
        with self._reading(key) as path:  # not mtime, which `cp -p` and rsync carry over from the original
            return datetime.fromtimestamp(path.stat().st_ctime, UTC)

    def list(self, folder: str, *, stamped: bool = False) -> dict[str, str]:
        entries = {}
        with self._explaining("read", folder):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._inside(folder)) as found:
                entries = {e.name + "/" * e.is_dir(): _stamp(e) if stamped else "" for e in found}
            if not folder:
                self._check_mounted(bool(entries))
        self.listed += len(entries)
        return entries

    def walk(self, folder: str, after: str = "") -> Iterator[str]:
        # A folder is read in no order, so one reading can miss both a deleted file and the one that replaced it.
        return walk_by_listing(lambda inside: self.list(inside) | self.list(inside), folder, after)

    def create(self, key: str, data: bytes) -> bool:
        with self._explaining("write to", key):
            path = self._inside(key)
            for _ in range(_WRITE_ATTEMPTS - 1):
                with contextlib.suppress(FileNotFoundError):  # someone deleted its folder, or the temporary file
                    return self._create(path, data)
            return self._create(path, data)

    def delete(self, *keys: str) -> None:
        parents = {}
        for key in keys:
            folder, _, name = key.rpartition("/")
            with self._explaining("delete", key):
                if folder not in parents:
                    parents[folder] = self._inside(folder)
                (parents[folder] / name).unlink(missing_ok=True)
        for parent in parents.values():
            with contextlib.suppress(OSError):  # it is not empty
                parent.rmdir()

    def _create(self, path: Path, data: bytes) -> bool:
        self._make_folder(path.parent)
        aside = path.with_name(ASIDE + uuid.uuid4().hex)
        try:
            with aside.open("xb") as file:
                self._share(aside, 0o044)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            created = _link(aside, path, data)
        finally:
            aside.unlink(missing_ok=True)
        _sync(path.parent)
        return created

    def _check_mounted(self, has_entries: bool) -> None:
        """An empty folder in place of the one that was listed before is a bare mount point, not an emptied store."""
        identity = None
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = self._root.stat()
            identity = status.st_dev, status.st_ino
        if has_entries:
            self._identity = identity
        elif self._identity not in (None, identity):
            raise Unreachable(f"{self.location} is gone, or no longer mounted")

    def _inside(self, key: str) -> Path:
        path = self.location
        for part in filter(None, key.split("/")):
            path += os.sep + part
            if os.path.islink(path) and not Path(os.path.realpath(path)).is_relative_to(self._root.resolve()):  # noqa: PTH114
                raise BrokenBundle(f"{key} is behind a link that leads out of the store")
        return Path(path)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            if self._root in folder.parents:
                self._share(folder, 0o055)
            _sync(folder.parent)

    def _share(self, path: Path, bits: int) -> None:
        """Whoever may read the store's folder may read what is put in it, whatever the writer's umask and group."""
        root = self._root.stat()
        own = path.stat()
        if own.st_gid != root.st_gid:
            with contextlib.suppress(OSError):  # the writer is not in that group
                os.chown(path, -1, root.st_gid)
        if root.st_mode & bits & ~own.st_mode:
            path.chmod(stat.S_IMODE(own.st_mode) | root.st_mode & bits)

    @contextlib.contextmanager
    def _reading(self, key: str) -> Iterator[Path]:
        with self._explaining("read", key):
            try:
                yield self._inside(key)
            except (FileNotFoundError, NotADirectoryError):
                raise NotFound(f"{key} is missing") from None
            except PermissionError as error:
                raise BrokenBundle(f"{key} cannot be read: {error.strerror}") from None

    @contextlib.contextmanager
    def _explaining(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unreachable(f"cannot {verb} {self._root / key}: {error.strerror or error}") from None


def _link(aside: Path, path: Path, data: bytes) -> bool:
    """A hard link appears whole, and only if its name is free, on network folders too."""
    try:
        os.link(aside, path)
    except FileExistsError:  # NFS also says this of a link that it has just made, if its first reply was lost
        return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
    except OSError as error:
        if error.errno in _NO_HARD_LINKS:
            raise OSError(error.errno, "the file system has no hard links: use another, or a bucket") from None
        raise
    return True


def _stamp(entry: os.DirEntry[str]) -> str:
    try:
        status = entry.stat()
    except FileNotFoundError:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _sync(folder: Path) -> None:
    """Makes a new entry survive a loss of power."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

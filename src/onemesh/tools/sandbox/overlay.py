"""A copy-on-write view of the file system, which all processes of a run share. Its calls need `lifted()`.

As in overlayfs, the user's files are the lower layer. What a script writes lands in the upper one, and what
it deletes is marked by a whiteout.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import stat
from typing import NamedTuple, NoReturn

from onemesh.tools.sandbox.permits import Permits, is_under

# A link in the upper layer that starts so stands for a lower file that was renamed, which so costs no copy.
_RENAMED = "/proc/self/root/."
_MOST_LINKS = 40


class Upper:
    """A run's changes, in a folder of their own."""

    def __init__(self, folder: str) -> None:
        self.folder, self.root = folder, f"{folder}/files"

    def hide(self, path: str) -> None:
        """Hide the lower file or folder at an absolute path."""
        os.makedirs(os.path.dirname(whiteout := self.whiteout(path)), exist_ok=True)
        os.close(os.open(whiteout, os.O_CREAT, 0o600))

    def hidden(self, folder: str) -> set[str]:
        """The names that are hidden in a lower folder."""
        whiteouts = self.whiteout(f"{folder}/")
        return set(os.listdir(whiteouts)) if os.path.isdir(whiteouts) else set()

    def whiteout(self, path: str) -> str:
        """The file whose existence hides `path`."""
        folder, _, name = path.rpartition("/")
        digest = hashlib.blake2b(os.fsencode(folder), digest_size=16).hexdigest()
        return f"{self.folder}/whiteouts/{digest}/{name}"


class Entry(NamedTuple):
    """What the view has at a path. Each mode is an `st_mode`, or 0 where there is nothing.

    Attributes:
        path: Absolute and free of links, as the script sees it. The root's is empty.
        source: Where to read it. Any call on it fails if there is nothing.
        covered: The lower layer does not show here.
        orphan: It is in no folder, so nothing can be made here.
    """

    path: str
    source: str
    mode: int = 0
    upper: int = 0
    lower: int = 0
    covered: bool = True
    orphan: bool = False

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


_ROOT = Entry("", "/", stat.S_IFDIR, stat.S_IFDIR, stat.S_IFDIR, covered=False)


class Overlay:
    """The view. Where `permits` allow it, and the script has no other version, changes are real."""

    def __init__(self, folder: str, permits: Permits) -> None:
        self.upper, self.permits = Upper(folder), permits
        self._root = self.upper.root

    def seen_as(self, path: str) -> str:
        """The script's name for a path that the kernel gives."""
        return (path.removeprefix(self._root) or "/") if is_under(path, [self._root]) else path

    def find(self, path: str, follow: bool = True, dir_fd: int | None = None) -> Entry:
        """Resolve a path as the kernel would. A link in either layer may lead into the other."""
        if not path.startswith("/"):
            start = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
            path = f"{self.seen_as(start)}/{path}"
        names, trail, links = path.rstrip("/").split("/")[::-1], [_ROOT], 0
        while names:
            here = trail[-1]
            if not here.is_folder:
                rest = "/".join(reversed(names))
                return Entry(os.path.normpath(f"{here.path}/{rest}"), f"{here.source}/{rest}", orphan=True)
            name = names.pop()
            if name == "..":
                trail = trail[:-1] or trail
            elif name not in ("", "."):
                entry = self.child(here, name)
                if not (stat.S_ISLNK(entry.mode) and (follow or names)) or _is_magic(entry.source):
                    trail.append(entry)
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    _fail(errno.ELOOP)
                target = os.readlink(entry.source)
                names += target.rstrip("/").split("/")[::-1]
                trail = trail[:1] if target.startswith("/") else trail
        return trail[-1]

    def child(self, folder: Entry, name: str) -> Entry:
        """The entry of a name in a folder. A symbolic link is not followed."""
        path = f"{folder.path}/{name}"
        copy = self._root + path
        upper = _mode(copy) if folder.upper else 0
        has_lower = stat.S_ISDIR(folder.lower)
        covered = not has_lower or bool(folder.upper and os.access(self.upper.whiteout(path), os.F_OK))
        lower = 0 if covered else _mode(path)
        if stat.S_ISLNK(upper) and (target := os.readlink(copy)).startswith(_RENAMED):
            source = target.removeprefix(_RENAMED)
            return Entry(path, source, _mode(source), upper, lower, covered)
        is_lower = not covered and (not upper or (stat.S_ISDIR(upper) and stat.S_ISDIR(lower)))
        return Entry(path, path if is_lower else copy, upper or lower, upper, lower, covered)

    def names(self, folder: Entry) -> list[str]:
        """What a folder holds."""
        found = os.listdir(folder.source)
        if self.holds_scratch(folder):  # a script that copies the folder would copy its copy
            found = [name for name in found if f"{folder.path}/{name}" != self.permits.scratch]
        if not (folder.upper and folder.lower):
            return found
        hidden = self.upper.hidden(folder.path)
        shown = (name for name in found if name not in hidden)
        return list(dict.fromkeys([*shown, *os.listdir(self._root + folder.path)]))

    def holds_scratch(self, folder: Entry) -> bool:
        return self.permits.scratch.rpartition("/")[0] == folder.path

    def is_real(self, entry: Entry) -> bool:
        """Whether a change here goes to the lower layer."""
        return not (entry.covered or entry.upper) and self.permits.allows(entry.path)

    def writable(self, entry: Entry, keep: bool = True) -> str:
        """The path at which to change or make an entry. With `keep`, its content is copied there first."""
        if entry.orphan or self.is_real(entry):
            return entry.source
        self._copy_up(entry, keep)
        return self._root + entry.path

    def restore(self, entry: Entry) -> bool:
        """Show a removed folder again if `--write` names it or one in it, so that this stays real."""
        hidden = not entry.mode and self._is_anchor(entry) and os.access(self.upper.whiteout(entry.path), 0)
        if hidden:
            os.unlink(self.upper.whiteout(entry.path))
        return hidden

    def remove(self, entry: Entry, is_folder: bool) -> None:
        self._require(entry, is_folder)
        if self.is_real(entry) and not self._is_anchor(entry):
            return (os.rmdir if is_folder else os.unlink)(entry.source)
        self._hide(entry)
        if entry.upper:
            (os.rmdir if is_folder else os.unlink)(self._root + entry.path)

    def rename(self, old: Entry, new: Entry) -> None:
        for entry in [old, new] if new.orphan else [old]:
            os.lstat(entry.source)
        if old.path == new.path:
            return
        if is_under(new.path, [old.path]):
            _fail(errno.EINVAL)
        if new.mode:
            self._require(new, old.is_folder)
        if self._is_anchor(old) or (new.mode and self._is_anchor(new)):
            _fail(errno.EBUSY)  # as for a mount point
        scratch, is_real = [self.permits.scratch], self.is_real(new)
        # A real file that moved to the scratch folder would be deleted with it.
        stays = not is_real or is_under(new.path, scratch)
        if self.is_real(old) and (is_under(old.path, scratch) or not stays):
            source = old.source
        else:
            self._lift_tree(old, copy=is_real)
            self._hide(old)
            source = self._root + old.path
        if new.is_folder and not is_real:
            self._hide(new)
        elif not is_real:
            self._copy_folder(os.path.dirname(new.path))
        move(source, new.source if is_real else self._root + new.path)

    def _is_anchor(self, entry: Entry) -> bool:
        """Whether it is, or holds, a folder that `--write` names. Landlock's rule would go with it."""
        return any(is_under(folder, [entry.path]) for folder in self.permits.folders)

    def _require(self, entry: Entry, is_folder: bool) -> None:
        """Raise what the kernel would, unless there is a file, or for `is_folder` an empty folder."""
        os.lstat(entry.source)
        if entry.is_folder != is_folder:
            _fail(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.names(entry):
            _fail(errno.ENOTEMPTY)

    def _hide(self, entry: Entry) -> None:
        if entry.lower:
            self._copy_folder(os.path.dirname(entry.path))  # only then does `child` look for whiteouts
            self.upper.hide(entry.path)

    def _lift_tree(self, entry: Entry, copy: bool) -> None:
        """Bring an entry and all below it into the upper layer: as copies, or as links to the lower files."""
        if copy or not stat.S_ISREG(entry.mode):
            self._copy_up(entry, keep=True)
        elif not entry.upper:
            self._copy_folder(os.path.dirname(entry.path))
            os.symlink(_RENAMED + entry.path, self._root + entry.path)
        for name in self.names(entry) if entry.is_folder else ():
            self._lift_tree(self.child(entry, name), copy)

    def _copy_folder(self, path: str) -> None:
        if not os.path.isdir(copy := self._root + path):
            self._copy_folder(os.path.dirname(path))
            with contextlib.suppress(FileExistsError):
                found = os.stat(path)
                os.mkdir(copy)
                os.chmod(copy, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
                os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))

    def _copy_up(self, entry: Entry, keep: bool) -> None:
        """Bring an entry into the upper layer: with its content if `keep`, else empty."""
        copy, draft = self._root + entry.path, f"{self.upper.folder}/draft"
        if entry.mode and entry.source == copy:
            return
        self._copy_folder(entry.path if entry.is_folder else os.path.dirname(entry.path))
        if entry.is_folder or not entry.mode:
            return
        with open(f"{self.upper.folder}/lock", "wb") as lock:  # ranks may append to one file at once
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if _mode(copy) == entry.upper:
                    if stat.S_ISLNK(entry.mode) or (keep and stat.S_ISREG(entry.mode)):
                        shutil.copy2(entry.source, draft, follow_symlinks=False)
                    else:
                        os.mknod(draft, entry.mode)
                    move(draft, copy)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(draft)
                fcntl.flock(lock, fcntl.LOCK_UN)  # a fork by another thread would hold it on


def move(source: str, target: str) -> None:
    """`os.replace`, also between file systems, and between folders under the first Landlock."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with contextlib.suppress(FileNotFoundError):
            (os.rmdir if stat.S_ISDIR(_mode(target)) else os.unlink)(target)
        shutil.move(source, target)


def _mode(path: str) -> int:
    try:
        return os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _is_magic(link: str) -> bool:
    """Whether a link leads to no path, as those in /proc to pipes and to deleted files do."""
    folder = os.path.dirname(link)
    return link.startswith("/proc/") and not os.path.exists(os.path.join(folder, os.readlink(link)))


def _fail(code: int) -> NoReturn:
    raise OSError(code, os.strerror(code), "")

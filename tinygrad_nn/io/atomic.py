"""Atomic file replacement: a reader sees either the old contents or the new, even after a crash."""

import errno
import os
from pathlib import Path

type FilePath = str | os.PathLike[str]


def write_atomically(path: FilePath, contents: bytes) -> None:
    """Write a temporary file and rename it to `path`. Follows symbolic links and preserves permissions."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory. Create it first", os.fspath(path))
    exists = target.exists()
    # `os.replace` needs write permission only on the directory, so reject a device or a read-only `target`.
    if exists and not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file. Pass a file's name", os.fspath(path))
    if not os.access(target.parent, os.W_OK) or (exists and not os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "The file or its directory is read-only", os.fspath(path))
    temporary_path = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    permissions = target.stat().st_mode & 0o777 if exists else 0o666
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
            if exists:
                temporary_path.chmod(permissions)  # the umask may have cleared some bits
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:  # report `path`, not `temporary_path`
        reason = error.strerror
        if isinstance(error, PermissionError):  # Windows raises this when `target` is open
            reason = f"{reason}. If a program has the file open, close it there, or use another name"
        raise OSError(error.errno, reason, os.fspath(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)

"""Process resource limits, and the remedy for each errno that reports one."""

import errno
import os
import resource
from contextlib import suppress

from scd_stream.errors import ScdError

_RESERVED_DESCRIPTORS = 32
_RAISE_DESCRIPTOR_LIMIT = (
    "Raise the hard limit on open files (`ulimit -Hn`, or LimitNOFILE under systemd), "
    "or run fewer dimensions in one process."
)
_GRANT_ACCESS = "Give this user access to the path, or choose another one."
_REMEDIES = {
    errno.ENOSPC: "Free disk space.",
    errno.EDQUOT: "Raise this user's disk quota, or delete some of its files.",
    errno.EFBIG: "Raise the limit on file size (`ulimit -f`).",
    errno.EACCES: _GRANT_ACCESS,
    errno.EPERM: _GRANT_ACCESS,
    errno.EROFS: "Mount the file system read-write, or choose another path.",
    errno.ENFILE: "Raise the system's limit on open files (fs.file-max).",  # Its text contains that of EMFILE.
    errno.EMFILE: _RAISE_DESCRIPTOR_LIMIT,
    errno.ENOMEM: "Raise the memory limit, or lower state.cache_mb.",
    errno.EAGAIN: "Raise the limit on threads (`ulimit -u`, or pids.max), or run fewer dimensions in one process.",
}


def find_remedy(error: object) -> str | None:
    """Match on the text of `error`, because RocksDB and librdkafka report `strerror` and no errno."""
    return next((remedy for code, remedy in _REMEDIES.items() if os.strerror(code) in str(error)), None)


def describe_os_error(error: OSError, default_remedy: str) -> str:
    return f"{error.strerror}. {find_remedy(error.strerror) or default_remedy}"


def raise_descriptor_limit() -> None:
    """Raise the soft limit to the hard limit. The default of 1,024 only protects `select`, which is not used."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports an infinite hard limit, and refuses that as a soft limit.
    new_limit = max(soft_limit, 10_240) if hard_limit == resource.RLIM_INFINITY else hard_limit
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def require_free_descriptors() -> None:
    """Raise ScdError if few descriptors are free. A Kafka client without sockets would look like an outage."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        open_count = len(os.listdir("/dev/fd"))
    except OSError as error:
        open_count = limit if error.errno == errno.EMFILE else 0
    if limit != resource.RLIM_INFINITY and open_count > limit - _RESERVED_DESCRIPTORS:
        raise ScdError(
            f"Too many open files: this process uses {open_count} of {limit} file descriptors. "
            + _RAISE_DESCRIPTOR_LIMIT
        )

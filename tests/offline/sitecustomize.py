"""With this folder on PYTHONPATH, each Python process notes its start in the file that OFFLINE_LOG
names, and notes and stops every call that could leave the machine, before it is made."""

import os
import sys

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")


def _note(line):
    with open(os.environ["OFFLINE_LOG"], "a") as log:  # noqa: PTH123
        print(line, file=log)


def _guard(event, details):
    if not event.startswith("socket.") or "OFFLINE_LOG" not in os.environ:
        return
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        host = details[1][0] if isinstance(details[1], tuple) else None  # Else a local socket.
    else:
        host = details[0] if event in _LOOKUPS else None
    if host and host not in _LOOPBACK:
        _note(f"stopped {event} {host}")
        raise PermissionError(f"{host} is outside this machine")


sys.addaudithook(_guard)
if "OFFLINE_LOG" in os.environ:
    _note(f"started {' '.join(' '.join(sys.orig_argv).split())}")

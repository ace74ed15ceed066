"""The first process inside bubblewrap. It starts the program under its limits, and ends when the program does.

When the first process of a PID namespace ends, the kernel kills all the others, and none of them can kill it. This
one also ends when its connection to the caller closes, so nothing outlives a caller that is killed.

It runs as a script, and imports little so that it starts quickly.
"""

import _thread
import os
import resource
import sys


def main(program: str, connection: int, user: int, limits: dict[str, int]) -> None:
    child = os.fork()
    if child == 0:
        _start_program(program, connection, user, limits)
    _thread.start_new_thread(_exit_when_closed, (connection,))
    while True:
        ended, status = os.wait()  # orphans become this process's children too
        if ended == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)


def _start_program(program: str, connection: int, user: int, limits: dict[str, int]) -> None:
    if os.getuid() != user:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    os.write(connection, b"1")  # from here on, a failure is the program's and not the sandbox's
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    for name, wanted in limits.items():
        kind = getattr(resource, name)
        _, hard = resource.getrlimit(kind)
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (limit, limit))
    os.execv(sys.executable, [sys.executable, program])


def _exit_when_closed(connection: int) -> None:
    try:
        os.read(connection, 1)
    finally:
        os._exit(1)


if __name__ == "__main__":
    pairs = [argument.split("=") for argument in sys.argv[4:]]
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), {name: int(value) for name, value in pairs})

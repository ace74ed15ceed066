"""Runs programs on this machine, each in a bubblewrap sandbox of its own."""

import json
import math
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from rlcore.sandbox import init_process
from rlcore.sandbox.interface import MAX_OUTPUT_BYTES, Limit, RunResult, Sandbox, SandboxError
from rlcore.sandbox.mounts import ENVIRONMENT, PYTHON, SCRATCH, mount_arguments
from rlcore.sandbox.seccomp import seccomp_filter
from rlcore.sandbox.usage import SAMPLE_SECONDS, UsageMeter

MAX_PROCESSES = 64  # threads count too
MAX_FILE_BYTES = 64 * 2**20
MAX_OPEN_FILES = 128

_NOBODY = 65534
_PROGRAM = "/program/main.py"
_START_SECONDS = 120
_OR_A_SERVER = "Or set reward.sandbox_fusion.url to a SandboxFusion server."


class Bubblewrap(Sandbox):
    """The program has no network, none of the user's files or environment, and limits on all that it uses."""

    def __init__(self, max_concurrent: int, memory_limit_mb: int) -> None:
        super().__init__(min(max_concurrent, usable_cores()), memory_limit_mb)

    def _run(self, code: str, stdin: str, timeout_seconds: float) -> RunResult:
        executable = _find_bubblewrap()
        memory_bytes = self.memory_limit_mb * 2**20
        limits = {
            "RLIMIT_AS": memory_bytes,
            "RLIMIT_DATA": memory_bytes,  # replaces the limit of a reward process, which would be inherited
            "RLIMIT_CPU": math.ceil(timeout_seconds) + 5,  # in case the caller is suspended, and so cannot measure
            "RLIMIT_NPROC": MAX_PROCESSES,
            "RLIMIT_FSIZE": MAX_FILE_BYTES,
            "RLIMIT_NOFILE": MAX_OPEN_FILES,
            "RLIMIT_CORE": 0,
        }
        try:
            with ExitStack() as cleanup:
                program = _SandboxedProgram(executable, code, stdin, limits, cleanup)
                return program.wait(timeout_seconds, memory_bytes)
        except OSError as error:
            raise SandboxError(_explain_failure(str(error))) from error


class _SandboxedProgram:
    """One run of bubblewrap. Leaving `cleanup` ends every process in it."""

    def __init__(self, executable: str, code: str, stdin: str, limits: dict[str, int], cleanup: ExitStack) -> None:
        self._is_root = os.geteuid() == 0
        self._init_pid: int | None = None
        self._connection, init_end = map(cleanup.enter_context, socket.socketpair())
        self._setup, setup_end = map(cleanup.enter_context, socket.socketpair())
        code_file = _read_only_file(code.encode(), cleanup)
        filter_file = _read_only_file(seccomp_filter(), cleanup)
        # Bubblewrap gets both ends. If its write failed because the caller was killed, it would leave a child behind.
        self._info, info_end = map(cleanup.enter_context, socket.socketpair())
        command = [
            executable,
            *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
            *("--unshare-cgroup-try", "--new-session", "--as-pid-1", "--hostname", "sandbox", "--cap-drop", "ALL"),
            *self._user_arguments(setup_end.fileno()),
            *("--info-fd", str(info_end.fileno()), "--seccomp", str(filter_file)),
            *mount_arguments(),
            *(("--size", str(limits["RLIMIT_AS"])) if _can_size_tmpfs(executable) else ()),
            *("--perms", "1777", "--tmpfs", SCRATCH),
            *("--perms", "0644", "--file", str(code_file), _PROGRAM, "--remount-ro", "/", "--chdir", SCRATCH),
            *(word for variable in ENVIRONMENT.items() for word in ("--setenv", *variable)),
            *(PYTHON, "-S", "-c", Path(init_process.__file__).read_text()),
            *(_PROGRAM, str(init_end.fileno()), str(_NOBODY), *(f"{name}={value}" for name, value in limits.items())),
        ]
        try:
            self._process = subprocess.Popen(
                command,
                stdin=_read_only_file(stdin.encode(), cleanup),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(
                    code_file,
                    filter_file,
                    *(end.fileno() for end in (self._info, info_end, setup_end, init_end)),
                ),
                env={},
                cwd="/",
                process_group=0,
            )
        finally:
            for end in (info_end, setup_end, init_end):
                end.close()
        cleanup.enter_context(self._process)
        cleanup.callback(self._kill)

    def _user_arguments(self, setup_end: int) -> list[str]:
        """The kernel puts no limit on root's processes, under whatever name, so root's program becomes `nobody`.

        Bubblewrap itself stays root, since only root may be able to reach the Python that it has to mount.
        """
        if self._is_root:
            return ["--userns-block-fd", str(setup_end), "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        return ["--uid", str(_NOBODY), "--gid", str(_NOBODY)]

    def wait(self, timeout_seconds: float, memory_bytes: int) -> RunResult:
        init_pid = self._wait_until_started()
        stdout = bytearray()
        stderr = bytearray()
        exceeded = self._read_output(stdout, stderr, UsageMeter(init_pid, timeout_seconds, memory_bytes))
        exit_code = None if exceeded else self._process.wait()
        if exit_code is not None and exit_code < 0:
            raise SandboxError(f"bubblewrap was killed from outside, by signal {-exit_code}.")
        return RunResult(stdout.decode(errors="replace"), stderr.decode(errors="replace"), exit_code, exceeded)

    def _wait_until_started(self) -> int:
        """Completes the set-up, and returns the id of the sandbox's first process."""
        self._info.settimeout(_START_SECONDS)
        self._connection.settimeout(_START_SECONDS)
        info = b""
        while b"}" not in info:
            received = self._info.recv(4096)
            if not received:
                raise self._failure()
            info += received
        init_pid = json.loads(info)["child-pid"]
        self._init_pid = init_pid
        with suppress(OSError):  # if the machine runs out of memory, the kernel kills the program and not the trainer
            Path(f"/proc/{init_pid}/oom_score_adj").write_text("1000")
        if self._is_root:
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{init_pid}/{name}").write_text(f"0 0 1\n{_NOBODY} {_NOBODY} 1\n")
            self._setup.sendall(b"1")
        if not self._connection.recv(1):
            raise self._failure()
        return init_pid

    def _read_output(self, stdout: bytearray, stderr: bytearray, meter: UsageMeter) -> Limit | None:
        """Reads until the sandbox has ended, or returns the limit that it has passed."""
        assert self._process.stdout and self._process.stderr
        with selectors.PollSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ, stdout)
            selector.register(self._process.stderr, selectors.EVENT_READ, stderr)
            while selector.get_map():  # bubblewrap holds both pipes open, whatever the program does with them
                for key, _ in selector.select(SAMPLE_SECONDS):
                    received = os.read(key.fd, 2**16)
                    key.data.extend(received)
                    if not received:
                        selector.unregister(key.fileobj)
                if len(stdout) + len(stderr) > MAX_OUTPUT_BYTES:
                    return "output"
                if exceeded := meter.exceeded():
                    return exceeded
        return None

    def _failure(self) -> SandboxError:
        _, stderr = self._process.communicate()
        message = stderr.decode(errors="replace").strip()[-500:]
        return SandboxError(_explain_failure(message or f"it ended with status {self._process.returncode}"))

    def _kill(self) -> None:
        """Bubblewrap ends only after every process in the sandbox has, so waiting for it waits for them all."""
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                if self._init_pid is None:
                    os.killpg(self._process.pid, signal.SIGKILL)
                else:
                    os.kill(self._init_pid, signal.SIGKILL)
        self._setup.close()  # bubblewrap may still be waiting for the set-up


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _find_bubblewrap() -> str:
    if sys.platform != "linux":
        raise SandboxError(f"Model-written code runs in bubblewrap, which needs Linux. Train on Linux. {_OR_A_SERVER}")
    executable = shutil.which("bwrap")
    if executable is None:
        raise SandboxError(
            "Model-written code runs in bubblewrap, which is not installed.\n"
            "Install it with `sudo apt-get install bubblewrap`, `sudo dnf install bubblewrap` or "
            f"`conda install -c conda-forge bubblewrap`. {_OR_A_SERVER}"
        )
    return os.path.abspath(executable)


@cache
def _can_size_tmpfs(executable: str) -> bool:
    """Older versions cannot, which leaves the scratch folder to the `UsageMeter` alone."""
    return b"--size" in subprocess.run([executable, "--help"], capture_output=True, env={}).stdout


def _explain_failure(message: str) -> str:
    if "Unknown option" in message:
        remedy = "It has to be version 0.5 or later, such as that of `conda install -c conda-forge bubblewrap`."
    elif any(sign in message for sign in ("namespace", "uid map", "Operation not permitted", "Permission denied")):
        remedy = (
            "It needs user namespaces, which seem to be off here. Check that `sysctl user.max_user_namespaces` is not "
            "0, that `kernel.unprivileged_userns_clone` is 1, and on Ubuntu that AppArmor allows them for bwrap. "
            "Docker allows them with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`."
        )
    else:
        remedy = "Check that `bwrap --unshare-all --ro-bind / / true` works here."
    return f"bubblewrap cannot start a sandbox: {message}\n{remedy} {_OR_A_SERVER}"


def _read_only_file(content: bytes, cleanup: ExitStack) -> int:
    """Returns a descriptor that can only read `content`, from a file that has no name."""
    with tempfile.TemporaryFile() as file:  # conda's Python has no `os.memfd_create`
        file.write(content)
        descriptor = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
    return descriptor

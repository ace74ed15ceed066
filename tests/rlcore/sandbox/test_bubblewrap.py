"""What a program can and cannot do in real bubblewrap."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rlcore.errors import UserError
from rlcore.sandbox import SandboxError, bubblewrap, mounts
from rlcore.sandbox.interface import MAX_OUTPUT_BYTES
from tests.rlcore.sandbox.support import local, needs_bubblewrap


def last_error(code, **settings):
    result = local(**settings).run(code)
    assert result.exit_code == 1, result
    return result.stderr.splitlines()[-1]


@needs_bubblewrap
class TestIsolation:
    def test_a_program_gets_its_input_and_returns_its_output_and_status(self):
        code = "import sys\nprint(len(sys.stdin.read()))\nprint('é', file=sys.stderr)\nsys.exit(3)"
        result = local().run(code, stdin="é" * 10**6)
        assert (result.stdout, result.stderr, result.exit_code, result.exceeded) == ("1000000\n", "é\n", 3, None)

    def test_it_sees_no_file_of_the_users(self, tmp_path):
        secret = tmp_path / "secret.txt"
        secret.write_text("secret")
        paths = [str(secret), __file__, pytest.__file__, "/etc/passwd", "/proc/self", "/sys"]
        code = f"import glob, os\nprint([path for path in {paths} if os.path.exists(path)])\n"
        code += "print(glob.glob('/python/lib*/python*/site-packages/*'))"
        assert local().run(code).stdout == "[]\n[]\n"

    def test_a_project_inside_a_library_folder_is_covered(self, tmp_path, monkeypatch):
        project = tmp_path / "lib/project"
        project.mkdir(parents=True)
        (project / "secret.txt").write_text("secret")
        monkeypatch.chdir(project)
        arguments = (*mounts.mount_arguments(), *mounts._library_folder(tmp_path / "lib", "/extra"))
        monkeypatch.setattr(bubblewrap, "mount_arguments", lambda: arguments)
        assert local().run("import os\nprint(os.listdir('/extra/project'))").stdout == "[]\n"

    def test_it_inherits_no_variable_descriptor_name_or_privilege(self, tmp_path, monkeypatch):
        monkeypatch.setenv("SANDBOX_TEST_KEY", "secret")
        code = "import os\nprint('secret' in str(os.environ), os.uname().nodename, os.getuid())\n"
        code += "print([number for number in range(1024) if os.path.exists(number)])\nos.setuid(0)"
        with open(tmp_path / "open.txt", "w") as file:
            os.set_inheritable(file.fileno(), True)
            result = local().run(code)
        assert result.stdout == "False sandbox 65534\n[0, 1, 2]\n"
        assert "os.setuid(0)" in result.stderr

    @pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
    def test_it_cannot_reach_a_server(self, family):
        with socket.socket(getattr(socket, family)) as server:
            server.bind(("127.0.0.1", 0) if family == "AF_INET" else f"\0sandbox-test-{os.getpid()}")
            server.listen()
            server.setblocking(False)
            code = f"import socket\nsocket.socket(socket.{family}).connect({server.getsockname()!r})"
            assert last_error(code).endswith(("Network is unreachable", "Connection refused"))
            with pytest.raises(BlockingIOError):
                server.accept()

    def test_it_writes_only_to_a_folder_that_goes_with_the_call(self):
        assert local().run("open('kept', 'w').write('x')").succeeded
        assert local().run("import os\nprint(os.listdir())").stdout == "[]\n"
        for folder in ("/", "/dev", "/python/lib"):
            assert "Read-only file system" in last_error(f"open('{folder}/new', 'w')")

    def test_it_can_use_numpy_and_a_pool_of_processes(self):
        code = "import multiprocessing, numpy\nprint(multiprocessing.Pool(2).map(abs, [-1]), numpy.arange(4).sum())"
        assert local().run(code).stdout == "[1] 6\n"


SLEEPING_CHILDREN = """
import os, time
children = 0
try:
    for _ in range(100):
        if os.fork() == 0:
            os.setsid()
            time.sleep(60)
            os._exit(0)
        children += 1
finally:
    print(children)
"""
HUNGRY_CHILDREN = """
import os, time
for _ in range(4):
    if os.fork() == 0:
        held = b"x" * 40 * 2**20
        break
time.sleep(60)
"""
HUNGRY_FILES = """
import contextlib, time
for number in range(16):
    with contextlib.suppress(OSError), open(str(number), "wb") as file:
        file.write(b"x" * 10 * 2**20)
time.sleep(60)
"""


@needs_bubblewrap
class TestLimits:
    @pytest.mark.parametrize(
        "code", ["while True: pass", "import os, time\nos.close(1)\nos.close(2)\ntime.sleep(60)"], ids=["busy", "idle"]
    )
    def test_an_endless_program_is_stopped(self, code):
        result = local().run(code, timeout_seconds=0.2)
        assert (result.exceeded, result.exit_code) == ("time", None)

    def test_a_huge_allocation_or_file_fails(self):
        assert last_error("bytearray(10**10)") == "MemoryError"
        assert "File too large" in last_error("file = open('big', 'wb', 0)\nfile.seek(2**30)\nfile.write(b'x')")
        assert "Bad file descriptor" in last_error("import os\nos.write(0, b'x')")
        assert local().run("import ctypes\nprint(ctypes.CDLL(None).memfd_create(b'uncounted', 0))").stdout == "-1\n"

    @pytest.mark.parametrize("code", [HUNGRY_CHILDREN, HUNGRY_FILES], ids=["children", "files"])
    def test_children_and_files_count_towards_memory(self, code):
        assert local(memory_limit_mb=100).run(code).exceeded == "memory"

    def test_memory_that_children_share_counts_once(self):
        code = "import os, time\nheld = b'x' * 40 * 2**20\nos.fork()\nos.fork()\ntime.sleep(0.2)"
        assert local(memory_limit_mb=100).run(code).succeeded

    def test_processes_are_limited_and_end_with_the_program(self):
        result = local().run(SLEEPING_CHILDREN)  # it would not return while a child held the output open
        assert 0 < int(result.stdout) < bubblewrap.MAX_PROCESSES
        assert "BlockingIOError" in result.stderr

    def test_endless_output_is_cut(self):
        result = local().run("while True: print('x' * 100_000)")
        assert result.exceeded == "output"
        assert len(result.stdout) < 1.01 * MAX_OUTPUT_BYTES

    @pytest.mark.slow
    def test_waiting_for_a_core_is_not_charged(self):
        core = min(os.sched_getaffinity(0))
        pinned = f"import os, time\nos.sched_setaffinity(0, [{core}])\n"
        rivals = [subprocess.Popen([sys.executable, "-c", pinned + "while True: pass"]) for _ in range(3)]
        code = pinned + "start = time.time()\nwhile time.time() < start + 1.3: os.sched_yield()"
        try:
            assert local().run(code, timeout_seconds=1).succeeded
        finally:
            for rival in rivals:
                rival.kill()
                rival.wait()

    def test_nothing_outlives_a_killed_caller(self):
        program = "import os, time\nos.fork()\nos.setsid()\ntime.sleep(300)"
        code = f"from rlcore.sandbox import Bubblewrap\nBubblewrap(1, 256).run({program!r}, timeout_seconds=300)"
        with subprocess.Popen([sys.executable, "-c", code]) as caller:
            descendants = []
            while len(descendants) < 4 and caller.poll() is None:  # bubblewrap, its first process, and the two
                time.sleep(0.02)
                descendants = psutil.Process(caller.pid).children(recursive=True)
            caller.kill()
        assert len(descendants) == 4
        deadline = time.monotonic() + 60
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline
                    time.sleep(0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")
class TestRefusals:
    def test_without_bubblewrap_nothing_runs_and_the_install_command_is_given(self, tmp_path, monkeypatch):
        monkeypatch.setenv("PATH", str(tmp_path))
        with pytest.raises(UserError, match=r"apt-get install bubblewrap.*sandbox_fusion\.url"):
            local().check()
        with pytest.raises(SandboxError):
            local().run(f"open({str(tmp_path / 'ran')!r}, 'w')")
        assert not (tmp_path / "ran").exists()

    @pytest.mark.parametrize(
        ("message", "remedy"),
        [("No permissions to create new namespace", "user namespaces"), ("Unknown option --perms", "0.5 or later")],
    )
    def test_a_bubblewrap_that_cannot_start_is_explained(self, message, remedy, tmp_path, monkeypatch):
        Path(tmp_path, "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {message}' >&2\nexit 1\n")
        Path(tmp_path, "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        with pytest.raises(UserError, match=f"(?s){message}.*{remedy}"):
            local().check()

    @needs_bubblewrap
    def test_too_little_memory_for_python_is_explained(self):
        with pytest.raises(UserError, match="memory_limit_mb=2 is enough"):
            local(memory_limit_mb=2).check()

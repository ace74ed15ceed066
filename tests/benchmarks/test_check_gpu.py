"""How `make check-gpu` selects, limits, judges and records its parts. Small scripts stand in for the real ones."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from unittest import mock

import pytest

from benchmarks.check_gpu import run
from benchmarks.check_gpu.__main__ import check, parse_options
from benchmarks.check_gpu.machine import PACKAGES, Gpu, Machine, Requirements
from benchmarks.check_gpu.parts import PARTS, Part, part_of_test
from benchmarks.check_gpu.processes import run_with_limit
from rlcore.errors import UserError
from tests.support.groups import SharedGroups
from tests.support.processes import is_gone, wait_until

H100 = Gpu("H100", 79.2, "9.0", native_bfloat16=True)
T4 = Gpu("T4", 14.6, "7.5", native_bfloat16=False)
VERSIONS = dict.fromkeys([*PACKAGES, "driver"]) | {"torch": "2.11.0", "cuda": "13.0"}
MACHINE = Machine([H100], cpu_cores=16, host_memory_gib=128, versions=VERSIONS)
WRITES_METRICS = "import sys; open(sys.argv[sys.argv.index('--json') + 1], 'w').write('{\"seconds\": 2}')"


@pytest.fixture
def checker(tmp_path, monkeypatch):
    """`checker(*arguments)` runs the check in an empty repository. It returns the failed parts and the summary."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(run.REPOSITORY), *sys.path]))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(run, "REPOSITORY", tmp_path)
    summary = tmp_path / "summary.json"

    def checker(*arguments, machine=MACHINE):
        failed = check(parse_options([*arguments, "--summary", str(summary)]), machine)
        return failed, json.loads(summary.read_text())

    def add_script(name, code, **fields):
        (tmp_path / f"{name}.py").write_text(code)
        monkeypatch.setitem(PARTS, name, Part(name, script=name, **fields))

    checker.add_script = add_script
    return checker


def statuses(summary):
    return {name: result["status"] for name, result in summary["parts"].items()}


@pytest.mark.parametrize(
    ("requirements", "gpus", "reason"),
    [
        (Requirements(), [], "needs a GPU, and torch sees none"),
        (Requirements(count=2), [H100], "needs 2 GPUs, and torch sees 1"),
        (Requirements(memory_gib=70), [T4], "needs 70 GiB of GPU memory, and the T4 has 14.6"),
        (Requirements(count=2, bfloat16=True), [H100, T4], "needs native bfloat16, which the T4 lacks"),
        (Requirements(memory_gib=70, bfloat16=True), [H100, T4], None),
    ],
)
def test_a_skip_says_what_the_gpus_lack(requirements, gpus, reason):
    assert requirements.skip_reason(gpus) == reason


@pytest.mark.parametrize(
    ("path", "markers", "part"),
    [
        ("tests/workers/rollout/test_kernels.py", {"gpu": {"bfloat16": True}}, "kernels"),
        ("tests/workers/test_new.py", {"gpu": {}}, "workers"),
        ("tests/new/test_new.py", {"gpu": {}, "slow": {}}, "other-tests"),
        ("tests/trainer/test_run.py", {"gpu": {"count": 2}}, "two-gpus"),
        ("tests/trainer/test_offload.py", {"gpu": {}, "engines": {}}, "engine-runs"),
        ("tests/workers/rollout/test_contract.py", {"contract": {}}, "native-engine"),
        ("tests/workers/rollout/test_contract.py", {"contract": {}, "engines": {}}, "engine-contract"),
        ("tests/trainer/test_engines.py", {"engines": {}, "slow": {}}, None),
        ("tests/workers/rollout/test_kernels.py", {}, None),
    ],
)
def test_every_gpu_test_has_a_part_that_runs_tests(path, markers, part):
    assert part_of_test(f"{path}::test_it", markers) == part
    assert part is None or PARTS[part].script is None


def test_only_correctness_fails_the_check_and_later_parts_still_run(checker):
    checker.add_script("broken", "raise SystemExit(3)")
    checker.add_script("peer", "raise MemoryError", checks_correctness=False)
    checker.add_script("sound", WRITES_METRICS)
    failed, summary = checker("broken", "peer", "trl", "two-gpus", "sound")
    assert failed == ["broken"]
    assert list(statuses(summary).values()) == ["failed", "failed", "skipped", "skipped", "passed"]
    assert summary["parts"]["trl"]["reason"] == "needs trl to be installed"
    assert summary["parts"]["sound"]["metrics"] == {"seconds": 2}
    assert summary["machine"]["gpus"][0]["name"] == "H100"


def test_parts_run_alone_add_to_the_summary_of_their_own_machine(checker):
    checker.add_script("broken", "raise SystemExit(3)")
    checker("broken")
    failed, summary = checker("trl")
    assert not failed
    assert statuses(summary) == {"broken": "failed", "trl": "skipped"}
    _, moved = checker("recipe", machine=replace(MACHINE, gpus=[T4]))
    assert statuses(moved) == {"recipe": "skipped"}
    assert moved["earlier"] == [{"machine": summary["machine"], "parts": summary["parts"]}]


def test_the_summary_is_on_disk_while_a_part_runs(checker, tmp_path):
    checker.add_script("copies", "import shutil; shutil.copy('summary.json', 'seen.json')")
    checker("trl", "copies")
    assert statuses(json.loads((tmp_path / "seen.json").read_text())) == {"trl": "skipped", "copies": "unfinished"}


def test_a_part_that_hangs_fails_at_the_limit(checker):
    checker.add_script("hangs", "import signal; signal.pause()")
    failed, summary = checker("hangs", "--time-limit", "0.2")
    assert failed == ["hangs"]
    assert statuses(summary) == {"hangs": "timed out"}


def test_the_limit_ends_a_parts_own_processes_and_no_others(tmp_path, monkeypatch):
    """The part ignores the interrupt, and has left an orphan in a session of its own, as Ray does."""
    monkeypatch.setattr("benchmarks.check_gpu.processes.GRACE_SECONDS", 0.1)
    script = "trap '' INT; (setsid sleep 600 & echo $! > orphan); echo $$ > partial; mv partial part; exec sleep 600"
    wait = subprocess.Popen.wait

    def wait_once_started(process, timeout=None):
        assert wait_until((tmp_path / "part").exists)
        return wait(process, timeout)

    bystander = subprocess.Popen(["sleep", "600"])
    try:
        with mock.patch.object(subprocess.Popen, "wait", wait_once_started):
            assert run_with_limit(["sh", "-c", script], tmp_path, os.environ, seconds=0.1) is None
        assert is_gone(int((tmp_path / "part").read_text()))
        assert is_gone(int((tmp_path / "orphan").read_text()))
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()


def test_a_part_reports_each_of_its_tests(checker, tmp_path):
    tests = """
        import pytest

        @pytest.mark.gpu
        def test_passes(): assert True

        @pytest.mark.gpu
        def test_fails(): raise ValueError("wrong sum")

        @pytest.mark.gpu(count=2)
        def test_skips(): pytest.skip("needs flash-attn")

        def test_needs_no_gpu(): assert False
    """
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_new.py").write_text(textwrap.dedent(tests))
    failed, summary = checker("other-tests", "two-gpus", "kernels", machine=replace(MACHINE, gpus=[H100, H100]))
    assert failed == ["other-tests"]
    assert statuses(summary) == {"other-tests": "failed", "two-gpus": "skipped", "kernels": "skipped"}
    results = summary["parts"]["other-tests"]["tests"]
    assert list(results["passed"]) == ["test_new.py::test_passes"]
    assert results["failed"] == {"test_new.py::test_fails": "ValueError: wrong sum"}
    assert results["unfinished"] == []
    assert summary["parts"]["two-gpus"]["reason"] == "1 skipped (needs flash-attn)"


def test_a_test_file_that_cannot_be_imported_fails_the_part(checker, tmp_path):
    (tmp_path / "test_new.py").write_text("import no_such_package")
    failed, summary = checker("kernels")
    assert failed == ["kernels"]
    assert "no_such_package" in summary["parts"]["kernels"]["tests"]["failed"]["test_new.py"]


def test_no_gpu_and_a_foreign_summary_file_are_refused(checker, tmp_path):
    with pytest.raises(UserError, match=r"(?s)needs a GPU.*finds no driver.*--device cpu"):
        checker(machine=replace(MACHINE, gpus=[]))
    (tmp_path / "summary.json").write_text("[1]")
    with pytest.raises(UserError, match="not a summary"):
        checker("trl")
    assert (tmp_path / "summary.json").read_text() == "[1]"


def test_shared_groups_give_up_their_gpus_to_a_new_group():
    groups = SharedGroups(lambda workers, kind: mock.Mock(), gpus=2)
    on_cpu = groups.get(2)
    both = groups.get(2, "cuda")
    engine = groups.get(1, "cuda", number=1)
    trainer = groups.get(1, "cuda")
    assert [group.close.called for group in (on_cpu, both, engine, trainer)] == [False, True, False, False]
    assert groups.get(1, "cuda", number=1) is engine
    assert groups.get(2, "cuda") is not both
    assert engine.close.called and trainer.close.called

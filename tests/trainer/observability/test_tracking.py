"""The real clients write, and their own readers read it back."""

import html
import json
import re
import shutil
import struct
import sys
import threading

import pytest

from rlcore.data.records import make_row
from tests.support.settings import settings_of, write_rows
from tests.support.workers import read_lines
from trainer.observability import tracking
from trainer.observability.console import Log
from trainer.observability.messages import showing_messages
from trainer.observability.trackers import SAMPLE_COLUMNS, TRACKERS
from trainer.observability.tracking import Tracking

Record = pytest.importorskip("wandb.proto.wandb_internal_pb2", reason="needs wandb").Record


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb_home"))
    for name in ("WANDB_DIR", "TENSORBOARD_DIR"):
        monkeypatch.delenv(name, raising=False)


def tensorboard_events(folder):
    # Imported late, since an engine's environment collects this file and may lack tensorboard.
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder)).Reload()


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, with a record in one or more pieces."""
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 2**15) in range(1, 7):
            at += left
            continue
        _, size, piece = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if piece in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_both_trackers_hold_every_metric_and_the_sample_table(run, tmp_path):
    rows = [make_row("mixed", f"{i}=", truth, chat=False) for i, truth in enumerate([[1], [2, 3], [4]])]
    folder = run(
        "trainer={logger: [wandb, tensorboard], project_name: tiny, experiment_name: first, log_val_generations: 2}",
        f"data.val_files={write_rows(tmp_path, rows, 'test')}",
        f"trainer.validation_data_dir={tmp_path}/answers",
        "trainer.total_training_steps=2",
        "trainer.test_freq=2",
    )
    metrics = {line.pop("step"): line for line in read_lines(folder / "metrics.jsonl")}

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    started = next(record.run for record in records if record.HasField("run"))
    assert (started.project, started.display_name) == ("tiny", "first")
    assert {item.key: json.loads(item.value_json) for item in started.config.update}["data"]["train_batch_size"] == 3
    history = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert {row["_step"]: {name: row[name] for name in metrics[row["_step"]]} for row in history} == metrics
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    table = json.loads((file.parent / "files" / history[-1]["val/generations.path"]).read_text())
    shown = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [row["step"] for row in shown] == [0, 0, 2, 2]
    assert [row["input"] for row in shown[:2]] == [row["input"] for row in shown[2:]]
    for row in shown:
        (answer,) = (a for a in read_lines(tmp_path / f"answers/{row['step']}.jsonl") if a["input"] == row["input"])
        assert (row["output"], row["score"], row["gts"]) == (answer["output"], answer["score"], str(answer["gts"]))

    events = tensorboard_events(folder / "tensorboard")
    for step, line in metrics.items():
        stored = {name: next(e.value for e in events.Scalars(name) if e.step == step) for name in line}
        assert stored == pytest.approx(line, rel=1e-6)
    assert [event.step for event in events.Tensors("val/generations/text_summary")] == [0, 2]


def test_a_models_text_stays_text_in_tensorboard(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    text = "</pre></td></table>\n\n# a | b\n\n![x](x.png) <img src=x.png> *c* `d` &amp; \\(e\\)"
    with (
        showing_messages(print),
        Tracking(settings_of("trainer.logger=tensorboard"), tmp_path, Log(), "id") as trackers,
    ):
        trackers.start(0, [])
        trackers.log(1, {}, [dict.fromkeys(SAMPLE_COLUMNS, "") | {"output": text}])
    (event,) = tensorboard_events(tmp_path / "tensorboard").Tensors("val/generations/text_summary")
    page = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert set(re.findall(r"<(\w+)", page)) <= {"table", "tbody", "tr", "td", "pre"}
    assert text in map(html.unescape, re.findall(r"(?s)<pre>(.*?)</pre>", page))


def test_trackers_that_cannot_start_do_not_end_the_run(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    folder = run("trainer.logger=[console,wandb,tensorboard]", "trainer.project_name=wandb/refuses/slashes")
    output = capsys.readouterr().out
    assert output.count("[tracker_failed]") == 2 and "pip install tensorboard" in output
    assert (folder / "final").is_dir() and "Traceback" in (folder / "log.txt").read_text()


def test_a_tracker_that_fails_midway_is_told_of_once_and_gets_the_later_steps(tmp_path, capsys):
    with (
        showing_messages(print),
        Tracking(settings_of("trainer.logger=tensorboard"), tmp_path, Log(), "id") as trackers,
    ):
        trackers.start(0, [])
        for step, value in enumerate([1.0, None, None, 4.0]):
            trackers.log(step, {"x": value})
    assert capsys.readouterr().out.count("[tracker_failed]") == 1
    assert [event.step for event in tensorboard_events(tmp_path / "tensorboard").Scalars("x")] == [0, 3]


def test_a_tracker_that_hangs_is_left_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(TRACKERS, "wandb", lambda *_: threading.Event().wait())
    monkeypatch.setattr(tracking, "CLOSE_SECONDS", 0.1)
    with showing_messages(print), Tracking(settings_of("trainer.logger=wandb"), tmp_path, Log(), "id") as trackers:
        trackers.start(0, [])
        trackers.log(1, {"x": 1})
    assert "[tracker_unfinished]" in capsys.readouterr().out


def test_a_resumed_run_is_the_same_run_with_each_step_once(run):
    settings = ["trainer.logger=[wandb,tensorboard]", "trainer.save_freq=1", "trainer.total_training_steps=3"]
    folder = run(*settings)
    shutil.rmtree(folder / "global_step_3")  # as if it had been killed after logging that step
    run(*settings, "trainer.total_training_steps=4")
    launches = [list(wandb_records(file)) for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]
    assert len({record.run.run_id for records in launches for record in records if record.HasField("run")}) == 1
    assert [[r.history.step.num for r in records if r.HasField("history")] for records in launches] == [
        [1, 2, 3],
        [3, 4],
    ]
    events = tensorboard_events(folder / "tensorboard")
    assert [event.step for event in events.Scalars("actor/lr")] == [1, 2, 3, 4]


def test_a_finding_reaches_both_trackers_as_text(tmp_path):
    with (
        showing_messages(print),
        Tracking(settings_of("trainer.logger=[wandb,tensorboard]"), tmp_path, Log(), "id") as trackers,
    ):
        trackers.start(0, [])
        trackers.log_finding(7, "repetition", "loops\n<b>so so</b>")
    (event,) = tensorboard_events(tmp_path / "tensorboard").Tensors("findings/repetition/text_summary")
    assert (event.step, event.tensor_proto.string_val[0]) == (7, b"<pre>loops\n&lt;b&gt;so so&lt;/b&gt;</pre>")
    records = list(wandb_records(next(tmp_path.glob("wandb/offline-run-*/*.wandb"))))
    assert [(r.alert.title, r.alert.text) for r in records if r.HasField("alert")] == [
        ("repetition at step 7", "loops")
    ]
    assert "findings/repetition" in {item.key for record in records for item in record.summary.update}

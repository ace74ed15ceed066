"""wandb and TensorBoard. Their libraries are imported only when a run asks for them."""

import html
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rlcore.settings.schema import Settings
from rlcore.settings.secrets import redacted_settings
from rlcore.types import History, Metrics

Sample = dict[str, Any]
SAMPLE_TABLE = "val/generations"
SAMPLE_COLUMNS = ["step", "data_source", "input", "output", "gts", "score"]
UPLOAD_SECONDS = 60


class Tracker(Protocol):
    place: str  # where the user finds it

    def start(self, next_step: int, history: History) -> None:
        """Called first, and again whenever the run returns to a checkpoint."""

    def log(self, step: int, metrics: Metrics, samples: Sequence[Sample]) -> None:
        """Records one step. Steps arrive in order, and each sample has the keys in `SAMPLE_COLUMNS`."""

    def log_finding(self, step: int, kind: str, text: str) -> None:
        """Records a health finding."""

    def close(self, failed: bool) -> None: ...


class Wandb:
    def __init__(self, settings: Settings, folder: Path, run_id: str) -> None:
        import wandb

        self._wandb = wandb
        self._rows = list[list[Any]]()
        try:
            self._run = wandb.init(
                id=os.environ.get("WANDB_RUN_ID") or run_id,
                resume="allow",
                allow_val_change=True,
                project=settings.trainer.project_name,
                name=settings.trainer.experiment_name,
                config=redacted_settings(settings),
                dir=os.environ.get("WANDB_DIR") or folder,
                settings=wandb.Settings(console="off", finish_timeout=UPLOAD_SECONDS),
            )
        except Exception:
            # wandb's service process keeps the id of a run that failed to start, and would refuse it as in use.
            wandb.teardown(exit_code=1)
            raise
        self.place = f"{Path(self._run.dir).parent}, for `wandb sync`" if self._run.offline else str(self._run.url)
        self._next_step = None if self._run.offline else self._run.step  # only the server knows the last step

    def start(self, next_step: int, history: History) -> None:
        """Sends the steps that had not been uploaded when an earlier process ended."""
        if self._next_step is None:
            self._next_step = next_step
        for step, metrics in history:
            self.log(step, metrics, [])

    def log(self, step: int, metrics: Metrics, samples: Sequence[Sample]) -> None:
        if step < (self._next_step or 0):  # wandb cannot overwrite a step, so a repeated one keeps its metrics
            return
        self._next_step = step + 1
        # A panel shows the latest table, so each has the earlier rows too.
        self._rows += [[sample[column] for column in SAMPLE_COLUMNS] for sample in samples]
        table = {SAMPLE_TABLE: self._wandb.Table(list(SAMPLE_COLUMNS), list(self._rows))} if samples else {}
        self._run.log({**metrics, **table}, step=step, commit=True)

    def log_finding(self, step: int, kind: str, text: str) -> None:
        self._run.summary[f"findings/{kind}"] = text
        self._run.alert(f"{kind} at step {step}", text.partition("\n")[0], "WARN")  # Slack would render a sample

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        self._wandb.teardown()


class TensorBoard:
    def __init__(self, _: Settings, folder: Path, __: str) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.place = os.environ.get("TENSORBOARD_DIR") or str(folder / "tensorboard")
        self._open = partial(SummaryWriter, self.place)
        self._writer: Any = None

    def start(self, next_step: int, _: History) -> None:
        """Opens a new event file, which hides the steps from `next_step` on in earlier files."""
        self.close(failed=False)
        self._writer = self._open(purge_step=next_step or None)

    def log(self, step: int, metrics: Metrics, samples: Sequence[Sample]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        if samples:
            rows = [SAMPLE_COLUMNS, *([sample[column] for column in SAMPLE_COLUMNS] for sample in samples)]
            # TensorBoard reads text as Markdown, except inside HTML.
            cells = ("".join(f"<td><pre>{html.escape(str(cell))}</pre></td>" for cell in row) for row in rows)
            self._writer.add_text(SAMPLE_TABLE, f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>", step)
        self._writer.flush()

    def log_finding(self, step: int, kind: str, text: str) -> None:
        self._writer.add_text(f"findings/{kind}", f"<pre>{html.escape(text)}</pre>", step)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        if self._writer:
            self._writer.close()


TRACKERS: dict[str, Callable[[Settings, Path, str], Tracker]] = {"wandb": Wandb, "tensorboard": TensorBoard}

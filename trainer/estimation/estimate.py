"""Everything that is estimated for one launch."""

from dataclasses import dataclass

from rlcore.settings.schema import Settings
from trainer.estimation.disk import Disk, disk_needs
from trainer.estimation.fit import Fit, Fitter
from trainer.estimation.gpus import Gpu
from trainer.estimation.remedies import Change, find_remedies
from trainer.estimation.step_time import FAST, SLOW, step_seconds


@dataclass(frozen=True)
class Estimate:
    fit: Fit
    disk: Disk | None  # None for a run that only validates
    step_seconds: tuple[float, float] | None  # likewise, and for one that does not fit
    remedies: list[Change]


def estimate(settings: Settings, gpu: Gpu) -> Estimate:
    fitter = Fitter(settings)
    fit = fitter.fit(settings, gpu)
    return Estimate(
        fit=fit,
        disk=disk_needs(fit) if fit.training else None,
        step_seconds=(step_seconds(fit, FAST), step_seconds(fit, SLOW)) if fit.training and fit.fits else None,
        remedies=[] if fit.fits else find_remedies(fitter, fit),
    )

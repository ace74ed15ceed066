"""Opens a launch's inputs, as a run does before it starts any worker."""

from rlcore.tools.runner import UserCodeRunner
from trainer.setup.preflight import open_inputs


def inputs_of(settings):
    """The result's tools and agents cannot be run."""
    with UserCodeRunner() as runner:
        return open_inputs(settings, runner)

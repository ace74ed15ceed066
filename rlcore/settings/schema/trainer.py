"""Settings under `trainer`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from rlcore.settings.kinds import Count, CountOrZero, NonNegative, Paths, Positive, Section, one_or_more, spelled

OtherLogger = Literal["mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb", "rl_insight"]
Logger = Annotated[Literal["console", "wandb", "tensorboard", "file", OtherLogger], spelled(tracking="wandb")]

DEFAULT_AUTOSAVE_MINUTES = 15


class TrainerSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes the GPUs if there are any."""
    nnodes: Count = 1
    """Nodes. More than one needs `RAY_ADDRESS`."""
    n_gpus_per_node: Count | None = None
    """Workers a node, on CPU too. Unset: one for each GPU, or one on a CPU."""
    ray_wait_register_center_timeout: Positive = 60
    """Seconds to wait for a cluster to have the devices."""
    seed: int = 0
    """Seeds everything."""
    plugins: Paths = []
    """Python files, or `pkg://MODULE`, that [register](plugins.md) estimators, losses and rewards of your own."""
    critic_warmup: CountOrZero = 0
    """The first step that updates the actor. Before it, only the critic learns."""
    total_epochs: CountOrZero = 30
    """The run's length in passes over the data."""
    total_training_steps: Count | None = None
    """The run's length in steps. It overrides `total_epochs`."""
    val_before_train: bool = True
    """Validate at step 0."""
    test_freq: int = -1
    """Validate every so many steps, and at the last. Below 1: at neither."""
    val_only: bool = False
    """Validate the model and exit. It needs no training file."""
    save_best: bool = True
    """With `test_freq` set, keep the model of the best validation in `best/`."""
    save_freq: int = -1
    """Steps between [checkpoints](checkpoints.md). The last step gets one too. Below 1: no regular ones."""
    autosave_minutes: NonNegative = DEFAULT_AUTOSAVE_MINUTES
    """Minutes between recovery checkpoints. The default stretches where saving is slow. 0 turns them off."""
    max_actor_ckpt_to_keep: CountOrZero | None = None
    """Regular checkpoints to keep. Older ones are deleted once a new one is whole. Unset or 0: all."""
    remove_previous_ckpt_in_save: bool = False
    """Early verl's way to keep one."""
    max_restarts: CountOrZero = 2
    """How often a launch replaces workers that die or hang, and goes on from the last checkpoint."""
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    """`auto` goes on from the run folder's last checkpoint. `disable` moves the folder's run aside."""
    resume_from_path: Annotated[str | None, BeforeValidator(lambda path: path or None)] = None
    """The checkpoint for `resume_path`."""
    project_name: str = "verl_examples"
    """wandb's project, and part of the run folder's default name."""
    experiment_name: str = "gsm8k"
    """wandb's run name, and part of the run folder's default name."""
    default_local_dir: str = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    """The run folder."""
    rollout_data_dir: str | None = "${trainer.default_local_dir}/rollouts"
    """Where each step's samples go. `null` writes none."""
    validation_data_dir: str | None = None
    """Where each validation's samples go. Unset: nowhere."""
    logger: Annotated[list[Logger], one_or_more] = ["console"]
    """Where metrics go, besides the run folder: `console`, `wandb`, `tensorboard`. verl's others do nothing."""
    log_val_generations: CountOrZero = 0
    """Send this many answers of each validation to the loggers, for the same prompts each time."""
    show_answers: CountOrZero = 0
    """At the end, show this many prompts' answers from the first and the last validation."""
    closing_note: str | None = None
    """Text to print when the run is done."""
    profile_steps: Annotated[
        list[Count], BeforeValidator(lambda steps: [steps] if isinstance(steps, int) else steps)
    ] = []
    """The steps to write [a trace](performance.md#tracing-a-step) of."""
    profile_operators: bool = False
    """In those steps, each worker writes a trace of torch's operators and kernels too. It slows them."""
    dry_run: bool = False
    """Check the settings, print the plan and exit."""

    @property
    def checkpoints_kept(self) -> int | None:
        return 1 if self.remove_previous_ckpt_in_save else self.max_actor_ckpt_to_keep or None

    @property
    def resuming_command(self) -> str:
        """In words."""
        return "The same command" + ", with trainer.resume_mode=auto," * (self.resume_mode == "disable")

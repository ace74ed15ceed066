"""Settings under `trainer`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from rlcore.settings.schema.kinds import Count, CountOrZero, NonNegative, Paths, Positive, Section, one_or_more, spelled

OtherLogger = Literal["mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb", "rl_insight"]
Logger = Annotated[Literal["console", "wandb", "tensorboard", "file", OtherLogger], spelled(tracking="wandb")]

DEFAULT_AUTOSAVE_MINUTES = 15


class TrainerSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device type. `auto` uses the GPUs if there are any."""
    nnodes: Count = 1
    """The number of nodes. More than one needs `RAY_ADDRESS`."""
    n_gpus_per_node: Count | None = None
    """Workers per node, also when running on CPU. Unset: one per GPU, or one on CPU."""
    ray_wait_register_center_timeout: Positive = 60
    """Seconds to wait for the Ray cluster to have enough free devices."""
    seed: int = 0
    """The seed from which all others are derived."""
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
    """Validate every this many steps, and at the last step. Below 1: neither."""
    val_only: bool = False
    """Validate the model and exit. It needs no training file."""
    save_best: bool = True
    """With `test_freq` set, keep the model of the best validation in `best/`."""
    save_freq: int = -1
    """Steps between [checkpoints](checkpoints.md). The last step gets one too. Below 1: no regular ones."""
    autosave_minutes: NonNegative = DEFAULT_AUTOSAVE_MINUTES
    """Minutes between recovery checkpoints. The default interval grows if saving is slow. 0 turns them off."""
    max_actor_ckpt_to_keep: CountOrZero | None = None
    """Regular checkpoints to keep. Older ones are deleted once a new one is complete. Unset or 0: all."""
    remove_previous_ckpt_in_save: bool = False
    """Keep only the latest regular checkpoint. Early versions of verl use this key."""
    max_restarts: CountOrZero = 2
    """How many times a launch replaces workers that die or hang, and resumes from the last checkpoint."""
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    """`auto` resumes from the run folder's last checkpoint. `disable` moves the folder's earlier run aside."""
    resume_from_path: Annotated[str | None, BeforeValidator(lambda path: path or None)] = None
    """The checkpoint to resume from, with `resume_mode=resume_path`."""
    project_name: str = "verl_examples"
    """wandb's project, and part of the run folder's default name."""
    experiment_name: str = "gsm8k"
    """wandb's run name, and part of the run folder's default name."""
    default_local_dir: str = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    """The run folder."""
    rollout_data_dir: str | None = "${trainer.default_local_dir}/rollouts"
    """The folder for each step's samples. `null`: they are not saved."""
    validation_data_dir: str | None = None
    """The folder for each validation's samples. Unset: they are not saved."""
    logger: Annotated[list[Logger], one_or_more] = ["console"]
    """Where to log metrics, besides the run folder: `console`, `wandb`, `tensorboard`. verl's others are ignored."""
    log_val_generations: CountOrZero = 0
    """Send this many answers of each validation to the loggers, for the same prompts each time."""
    show_answers: CountOrZero = 0
    """At the end, show this many prompts' answers from the first and the last validation."""
    closing_note: str | None = None
    """Text to print when the run is done."""
    profile_steps: Annotated[
        list[Count], BeforeValidator(lambda steps: [steps] if isinstance(steps, int) else steps)
    ] = []
    """The steps for which to write [a trace](performance.md#tracing-a-step)."""
    profile_operators: bool = False
    """In `profile_steps`, each worker also traces torch's operators and kernels. This slows those steps."""
    dry_run: bool = False
    """Check the settings, print the plan and exit."""

    @property
    def checkpoints_kept(self) -> int | None:
        return 1 if self.remove_previous_ckpt_in_save else self.max_actor_ckpt_to_keep or None

    @property
    def resuming_command(self) -> str:
        """The start of a sentence that tells the user how to resume this run."""
        if self.resume_mode == "disable":
            return "The same command, with trainer.resume_mode=auto,"
        return "The same command"

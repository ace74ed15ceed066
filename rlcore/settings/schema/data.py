"""Settings under `data`."""

from typing import Any, Literal

from rlcore.settings.schema.kinds import Count, CountOrAll, Paths, Section


class DataSettings(Section):
    train_files: Paths = []
    """The training data: a file, a folder, a glob or a [hub data set](data.md#hub-data-sets), or a list of them."""
    val_files: Paths = []
    """The validation data, in the same forms as `train_files`. With none, the run does not validate."""
    train_max_samples: CountOrAll = -1
    """Use only this many training rows: a seeded random sample, or the first ones if `shuffle` is off. -1: all."""
    val_max_samples: CountOrAll = -1
    """Use only this many validation rows, chosen as for `train_max_samples`. -1: all."""
    prompt_key: str = "prompt"
    """The column that holds the prompt: a list of messages, or a plain string."""
    reward_fn_key: str = "data_source"
    """The column that selects the reward. Where it is empty, the file's name is used."""
    image_key: str | None = "images"
    """The column of [images](images.md). Columns named `image` and `images` are read too.
    `null` tells `trainer.estimate` that the data has none."""
    mm_processor_kwargs: dict[str, Any] = {}
    """Options for the model's image processor, such as `max_pixels`, `size` or `do_image_splitting`."""
    image_patch_size: Count | None = None
    """The side of the vision tower's patches, in pixels. The model's own is always used, and another is an error."""
    video_key: str | None = "videos"
    """The column of videos. A row with a video is refused."""
    audio_key: str | None = "audios"
    """The column of audio. A row with audio is refused."""
    system_prompt: str | None = None
    """A system message for each prompt that has none. A plain string becomes the user message after it."""
    apply_chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as Qwen3's `enable_thinking`."""
    train_batch_size: Count = 1024
    """Prompts per step. An epoch's last batch is dropped if it is incomplete."""
    gen_batch_size: Count | None = None
    """With `algorithm.filter_groups`: how many prompts may be accepted or generating at once. Unset:
    `train_batch_size`.
    """
    max_prompt_length: Count = 512
    """The longest prompt, in tokens, after the chat template is applied."""
    max_response_length: Count = 512
    """The longest response, in tokens. A response is truncated there."""
    filter_overlong_prompts: bool = False
    """Drop the prompts that are over `max_prompt_length`, and report how many."""
    truncation: Literal["error", "left", "right", "middle"] = "error"
    """Which part to remove from a prompt over `max_prompt_length`, if it is not dropped."""
    shuffle: bool = True
    """Shuffle the prompts in each epoch."""
    seed: int | None = None
    """The seed for shuffling. Unset: `trainer.seed`."""

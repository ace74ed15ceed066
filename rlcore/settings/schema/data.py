"""Settings under `data`."""

from typing import Any, Literal

from rlcore.settings.kinds import Count, CountOrAll, Paths, Section


class DataSettings(Section):
    train_files: Paths = []
    """A file, a folder or a glob, or a list of them: parquet, JSONL, JSON or CSV."""
    val_files: Paths = []
    """The same, for validation. With none, the run does not validate."""
    train_max_samples: CountOrAll = -1
    """Use this many rows: a seeded choice, or without `shuffle` the first. -1: all."""
    val_max_samples: CountOrAll = -1
    """The same, for validation."""
    prompt_key: str = "prompt"
    """The column that holds the prompt: a list of messages, or a plain string."""
    reward_fn_key: str = "data_source"
    """The column that picks the reward. Where it is empty, the file's name does."""
    image_key: str | None = "images"
    """A column of images. A prompt can be text alone, so a row that has any is refused."""
    video_key: str | None = "videos"
    """A column of videos, which are refused too."""
    audio_key: str | None = "audios"
    """A column of audio, which is refused too."""
    system_prompt: str | None = None
    """A system message for each prompt that has none. A plain string becomes the user message after it."""
    apply_chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as Qwen3's `enable_thinking`."""
    train_batch_size: Count = 1024
    """Prompts a step. An epoch's short last batch is dropped."""
    gen_batch_size: Count | None = None
    """With `algorithm.filter_groups`: prompts kept or being answered at one time. Unset: `train_batch_size`."""
    max_prompt_length: Count = 512
    """In tokens, after the chat template."""
    max_response_length: Count = 512
    """In tokens."""
    filter_overlong_prompts: bool = False
    """Drop and count the prompts over the limit."""
    truncation: Literal["error", "left", "right", "middle"] = "error"
    """Which part to cut from a prompt over the limit, if it is not dropped."""
    shuffle: bool = True
    """Take each epoch's prompts in a new order."""
    seed: int | None = None
    """Seeds that order. Unset: `trainer.seed`."""

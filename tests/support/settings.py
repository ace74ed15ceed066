"""Settings from overrides, with short names for the long prefixes."""

from omegaconf import OmegaConf

from rlcore.data.files import write_splits
from rlcore.data.records import make_row
from rlcore.settings.overrides import overridden_keys
from rlcore.settings.parse import parse_launch

FLOAT32 = ["actor.fsdp_config.dtype=float32", "ref.fsdp_config.dtype=float32", "rollout.dtype=float32"]


def spell_out(overrides):
    roles = ("model.", "actor.", "ref.", "rollout.")
    return [f"actor_rollout_ref.{text}" if text.startswith(roles) else text for text in overrides]


def launch_of(*overrides):
    given = spell_out(overrides)
    return parse_launch(OmegaConf.to_container(OmegaConf.from_dotlist(given)), overridden_keys(given))


def settings_of(*overrides):
    return launch_of(*overrides).settings


def write_rows(folder, rows, name="train"):
    (path,) = write_splits(str(folder), {name: rows})
    return str(path)


def sums(count, chat=False):
    """Prompts of several lengths."""
    return [
        make_row("arithmetic", f"{7**i % 10 ** (i % 4 + 1)}+{i}=", str(i), chat=chat, index=i) for i in range(count)
    ]

"""Settings and data for supervised runs."""

import json

from omegaconf import OmegaConf

from rlcore.settings.dialects import SFT
from rlcore.settings.overrides import overridden_keys
from rlcore.settings.parse import parse_launch


def sft_launch(*overrides):
    return parse_launch(OmegaConf.to_container(OmegaConf.from_dotlist(overrides)), overridden_keys(overrides), SFT)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def conversations(count, first=0):
    """Of one, two and three exchanges, with answers of several lengths."""

    def exchange(number):
        term = 7**number % 10 ** (number % 4 + 1)
        return [{"role": "user", "content": f"{term}+{number}="}, {"role": "assistant", "content": str(term + number)}]

    return [
        {"messages": [message for turn in range(row % 3 + 1) for message in exchange(row + turn)]}
        for row in range(first, first + count)
    ]

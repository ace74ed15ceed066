"""Any engine in the test's own process, and the marks that tests of vLLM and SGLang carry."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import ray
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.settings import settings_of
from workers.memory.device import DeviceMemory
from workers.model.architecture import inspect_architecture
from workers.model.loading import open_model
from workers.rollout.external.engine import ExternalEngine
from workers.rollout.external.tensor_parallel import TensorParallelGroup, start_server
from workers.rollout.native.build import build_native_engine

EXTERNAL = ("vllm", "sglang")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The smallest heads that the engines' kernels take, and a vocabulary that they split without padding.
SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 64, "vocab_size": 128, "max_position_embeddings": 512}
LONGEST = 512


def byte_tokenizer():
    """120 tokens. Some are several characters or parts of one, and the last two are a special and an added token."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((accent, _),), ((euro, _),) = spell.pre_tokenize_str("\u00e9"), spell.pre_tokenize_str("\u20ac")
    parts = [*accent, accent, *euro, euro[:2], euro[1:], euro[2] + accent[0]]
    parts += [piece for letter in "abcdefghijklmnopqrstu" for piece in (letter + accent[0], accent[1] + letter)]
    words = [first + second + "." for first in "abcdefg" for second in "rstuvwxyz"]
    pieces = ["<pad>", "<s>", "</s>", "a", *parts, *words]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<pad>"
    )
    tokenizer.add_tokens(["<|call|>"], special_tokens=True)
    tokenizer.add_tokens(["</tool_call>"])
    return tokenizer


def up_to_a_stop_string(tokenizer, token_ids, stop):
    """The shortest start of `token_ids` whose whole text has one of the strings, or None."""
    known = set(tokenizer.get_vocab().values())
    for end in range(1, len(token_ids) + 1):
        text = tokenizer.decode([token for token in token_ids[:end] if token in known])
        if any(string in text for string in stop):
            return token_ids[:end]
    return None


def on(name, devices=1, *more, slow=False):
    """A case for an external engine across `devices`."""
    marks = [pytest.mark.engines, pytest.mark.skipif(not find_spec(name), reason=f"{name} is not installed")]
    if slow:
        marks.append(pytest.mark.slow)
    if DEVICE == "cuda" and torch.cuda.device_count() < devices:
        marks.append(pytest.mark.skip(reason=f"needs {devices} GPUs"))
    return pytest.param((name, devices, *more), marks=marks, id="-".join(map(str, (name, devices, *more))))


class WholeGroup:
    """The members of a team as one engine. They take turns with the requests."""

    def __init__(self, members, server):
        self.members = members
        self.server = server

    def generate(self, request):
        return self.members[request.id % len(self.members)].generate(request)

    def abort(self, request_id):
        return self.members[request_id % len(self.members)].abort(request_id)

    def __getattr__(self, name):
        async def on_all(*arguments):
            calls = (getattr(member, name)(*arguments) for member in self.members)
            for result in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(result, Exception):
                    raise result

        return on_all


@contextmanager
def running(name, devices, path, *overrides, images=None):
    """An engine that has started, and is asleep. The external ones need the cluster."""
    given = [f"model.path={path}", f"rollout.name={name}", "rollout.dtype=float32", "rollout.max_num_seqs=64"]
    settings = settings_of(*given, "rollout.enforce_eager=true", *overrides).actor_rollout_ref
    threads, members, server = [ThreadPoolExecutor(1) for _ in range(devices)], [], None
    if name != "native":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        # In reverse, so that no rank of the engine is on the card of the member with its number.
        server = start_server(visible[:devices][::-1] if DEVICE == "cuda" else [], range(devices))
    for member, thread in enumerate(threads):
        model = open_model(settings.model, with_vision=images is not None)
        memory = DeviceMemory(torch.device("cuda", member) if DEVICE == "cuda" else torch.device("cpu"), 1)
        if server is None:
            members.append(build_native_engine(model, settings.rollout, LONGEST, memory, thread)[0])
        else:
            parts = inspect_architecture(model, LONGEST), settings, LONGEST, memory, thread
            members.append(ExternalEngine(model, *parts, TensorParallelGroup(server, devices, member), images))
    try:
        cache = 2**32 if DEVICE == "cuda" else 2**26
        for start in [thread.submit(member.start, cache) for thread, member in zip(threads, members, strict=True)]:
            start.result()
        yield WholeGroup(members, server)
    finally:
        if server is not None:
            ray.kill(server)

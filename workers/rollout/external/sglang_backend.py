"""SGLang, through its tokenizer manager, since `Engine`'s own methods block. Only its own processes import this."""

import ctypes
import json
import os
import pickle
import signal
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import io_struct as io
from sglang.srt.server_args import ServerArgs
from torch import Tensor, nn

from rlcore.batching.kept_sets import KeptSets
from rlcore.types import MOST_KEPT_IDS, SamplingParams
from workers.memory.device import GIB
from workers.rollout.external.backend import EngineLaunch, OnTokens, PartialOutput
from workers.rollout.external.images import ProcessedImage
from workers.rollout.external.ipc_buckets import nameless_file
from workers.rollout.external.receiver import check_marks, error_of, load_ipc_bucket, mark_parameters

_RECEIVER = f"{__name__}.receive"
_CONTEXT_MARGIN = 8  # SGLang keeps a few positions for itself
_IDLE_SECONDS = 120
_UNUSED = ("visual.",)  # SGLang may build a vision tower, which never runs
# These read `language_model_only` from their config. With it, Qwen2.5-VL would build its tower and lose its positions.
_CAN_SKIP_VISION_TOWER = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def engine_arguments(launch: EngineLaunch) -> dict[str, Any]:
    settings = launch.settings
    arguments = {
        "model_path": launch.model_folder,
        "load_format": "dummy",
        "trust_remote_code": launch.model.trust_remote_code,
        "skip_tokenizer_init": True,
        "disable_multimodal": True,  # or it would look for a vision-language model's processor
        "incremental_streaming_output": False,  # each streamed result has all the tokens so far
        "grammar_backend": "none",
        "sampling_defaults": "openai",
        "dtype": launch.dtype,
        "enable_fp32_lm_head": launch.model.fp32_output_layer,
        "context_length": launch.longest_sequence + _CONTEXT_MARGIN,
        "max_running_requests": settings.max_num_seqs,
        "max_prefill_tokens": settings.max_num_batched_tokens,
        "chunked_prefill_size": settings.max_num_batched_tokens,
        "tp_size": launch.devices,
        "custom_weight_loader": [_RECEIVER],
        "sleep_on_idle": True,  # or it spins on a core while the trainer works
        "log_level": "warning",
    }
    config = json.loads((Path(launch.model_folder) / "config.json").read_bytes())
    if config.get("model_type") in _CAN_SKIP_VISION_TOWER:
        arguments["json_model_override_args"] = json.dumps({"language_model_only": True})
    if launch.on_gpu:
        working = min(launch.working_bytes, launch.cache_bytes // 2)  # which SGLang's fraction leaves out
        # The fraction is of what SGLang finds free, once its own process has taken about 1 GiB.
        fraction = (launch.weight_bytes + launch.cache_bytes - working) / (launch.free_bytes - GIB)
        arguments |= {
            "enable_memory_saver": True,
            "disable_cuda_graph": settings.enforce_eager,
            "mem_fraction_static": min(fraction, 0.95),
            **({"attention_backend": "triton"} if launch.dtype == "float32" else {}),  # its defaults are for 16 bits
        }
    else:
        arguments |= {
            "device": "cpu",
            "attention_backend": "torch_native",
            "sampling_backend": "pytorch",
            "disable_overlap_schedule": True,
            "max_total_tokens": launch.cache_bytes // launch.token_bytes,
        }
    return launch.with_own_options(arguments, ServerArgs.__struct_fields__)


def _private_rendezvous() -> dict[str, str]:
    """Makes SGLang's ranks rendezvous through a file. Its TCP store would listen on every interface, unprotected."""
    store = Path(tempfile.gettempdir()) / f"rlcore-sglang-{uuid.uuid4().hex}"
    return {
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{store}",
        # Nothing listens here. On a CPU, SGLang names its shared memory by these, and no two engines may share it.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(os.getpid()),
    }


class SglangBackend:
    """The `Backend` for SGLang."""

    def __init__(self, launch: EngineLaunch) -> None:
        # SGLang ends this process by SIGQUIT when a rank dies, and a shell's background job ignores that signal.
        # Python's own `signal` works on the main thread alone.
        ctypes.CDLL(None).signal(signal.SIGQUIT, None)
        os.environ.update(_private_rendezvous())
        self._engine = Engine(**engine_arguments(launch))
        self._manager = self._engine.tokenizer_manager
        self._manager.auto_create_handle_loop()

    async def generate(
        self,
        name: str,
        prompt_ids: list[int],
        images: Sequence[ProcessedImage],
        sampling: SamplingParams,
        seed: int,
        salt: str,
        on_tokens: OnTokens | None,
    ) -> PartialOutput:
        parameters = {
            "max_new_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k if sampling.top_k > 0 else -1,
            "repetition_penalty": sampling.repetition_penalty,
            "stop_token_ids": sorted(sampling.stop_ids),
            "ignore_eos": not sampling.stop_ids,  # it would switch stop_token_ids off too
            "sampling_seed": seed,
        }
        # SGLang returns kept sets only under a top-k, and copies that many ids from the GPU for every token.
        records = sampling.records_kept_sets and 0 < sampling.top_k <= MOST_KEPT_IDS
        request = io.GenerateReqInput(
            input_ids=prompt_ids,
            sampling_params=parameters,
            return_logprob=True,
            return_sampling_mask=records,
            rid=name,
            cache_salt=salt,
            stream=on_tokens is not None,
        )
        async for result in self._manager.generate_request(request, None):
            metadata = result["meta_info"]
            ending = metadata["finish_reason"]
            if on_tokens and not ending:
                await on_tokens(result["output_ids"])
        if ending.get("status_code"):  # SGLang raises its errors only for a request that does not stream
            raise RuntimeError(ending["message"])
        scored = metadata.get("output_token_logprobs", [])
        spans = metadata.get("weight_versions", [])
        versions = [int(span["version"]) for span in spans for _ in range(span["start"], span["end"])]
        logprobs = [logprob for logprob, _, _ in scored]  # after the penalty, and over the whole vocabulary
        kept_sets = None
        if records and scored:
            kept_sets = KeptSets.from_lists(metadata["output_token_sampling_mask"])
            choices = zip(kept_sets.sizes, metadata["output_token_sampling_logprobs"], logprobs, strict=True)
            logprobs = [truncated if size else whole for size, truncated, whole in choices]
        penalises = sampling.replay and sampling.repetition_penalty != 1
        return PartialOutput(
            token_ids=[token for _, token, _ in scored],
            logprobs=logprobs,
            kept_sets=kept_sets,
            penalty_starts=[len(prompt_ids)] * len(scored) if penalises else None,  # it leaves the prompt out
            weight_versions=versions,
            cached_tokens=metadata.get("cached_tokens", 0),
        )

    async def abort(self, names: list[str]) -> None:
        for name in names:
            self._manager.abort_request(name)

    async def freeze(self) -> None:
        await self._manager.pause_generation(io.PauseGenerationReqInput(mode="in_place"))

    async def thaw(self) -> None:
        await self._manager.continue_generation(io.ContinueGenerationReqInput(torch_empty_cache=False))

    async def label_weights(self, version: int) -> None:
        request = io.UpdateWeightVersionReqInput(new_version=str(version), abort_all_requests=False)
        await self._manager.update_weight_version(request)

    async def drop_cache(self) -> None:
        """Flushes the prefix cache once the scheduler is idle. Without that wait, it can race with the last batch."""
        result = await self._manager.flush_cache(timeout_s=_IDLE_SECONDS)
        if not result.success:
            raise RuntimeError(f"SGLang did not drop its cache: {result.message}")

    async def sleep(self) -> None:
        await self.drop_cache()
        await self._manager.release_memory_occupation(io.ReleaseMemoryOccupationReqInput())

    async def wake_weights(self) -> None:
        await self._manager.resume_memory_occupation(io.ResumeMemoryOccupationReqInput(tags=["weights"]))

    async def wake_cache(self) -> None:
        await self._manager.resume_memory_occupation(io.ResumeMemoryOccupationReqInput(tags=["kv_cache", "cuda_graph"]))

    async def begin_sync(self) -> list[str]:
        begun, message = await self._manager.begin_weight_update(io.BeginWeightUpdateReqInput())
        return await self._on_ranks("mark") if begun else [message]

    async def deliver(self, ipc_buckets: bytes) -> list[str]:
        return await self._on_ranks("load", ipc_buckets)

    async def end_sync(self) -> list[str]:
        errors = await self._on_ranks("check")
        ended, message = await self._manager.end_weight_update(io.EndWeightUpdateReqInput())
        return errors if ended else [*errors, message]

    async def _on_ranks(self, action: str, ipc_buckets: bytes = b"") -> list[str]:
        """Runs `receive` on every rank, and returns their errors.

        SGLang passes a custom loader only tensors and ignores its result, so the message is a tensor and the reply
        is a file.
        """
        with nameless_file() as reply:
            message = torch.frombuffer(bytearray(pickle.dumps((action, ipc_buckets, reply))), dtype=torch.uint8).clone()
            request = io.UpdateWeightsFromTensorReqInput(
                serialized_named_tensors=self._engine.serialize_tensors_per_rank([("message", message)], None),
                load_format=_RECEIVER,
                flush_cache=False,
            )
            done, cause = await self._manager.update_weights_from_tensor(request)
            return Path(reply).read_text(encoding="utf-8").splitlines() if done else [cause]


def receive(model: nn.Module, tensors: list[tuple[str, Tensor]]) -> None:
    """Runs in each of SGLang's ranks, which has moved the message [bytes] to its device."""
    ((_, message),) = tensors
    action, ipc_buckets, reply = pickle.loads(message.cpu().numpy().tobytes())
    actions = {
        "mark": lambda: mark_parameters(model, _UNUSED),
        "load": lambda: load_ipc_bucket(model, ipc_buckets, message.device),
        "check": lambda: check_marks(model, _UNUSED),
    }
    if error := error_of(actions[action]):
        with open(reply, "a", encoding="utf-8") as file:
            print(error, file=file)

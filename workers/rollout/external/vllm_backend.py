"""vLLM, through its `AsyncLLM`. Only the engine's own processes import this."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from vllm import SamplingParams as VllmSamplingParams
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from rlcore.batching.kept_sets import KeptSets
from rlcore.types import MOST_KEPT_IDS, SamplingParams
from workers.rollout.external.backend import EngineLaunch, OnTokens, PartialOutput
from workers.rollout.external.images import ProcessedImage
from workers.rollout.external.receiver import check_marks, error_of, load_ipc_bucket, mark_parameters
from workers.rollout.external.vllm_images import forget_images, image_arguments, prompt_with_images

# A request fails if vLLM's core has dropped pixel values that its front end believes it has. It is then sent again.
_IMAGE_ATTEMPTS = 2


def engine_arguments(launch: EngineLaunch) -> dict[str, Any]:
    settings = launch.settings
    arguments = {
        "model": launch.model_folder,
        "load_format": "dummy",
        "trust_remote_code": launch.model.trust_remote_code,
        **image_arguments(launch.images),
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",  # the others leave the temperature out
        "return_sampling_mask": settings.replays and settings.truncates,
        "dtype": launch.dtype,
        "hf_overrides": {"head_dtype": "float32"} if launch.model.fp32_output_layer else {},
        "max_model_len": launch.longest_sequence,
        "max_num_seqs": settings.max_num_seqs,
        "max_num_batched_tokens": max(settings.max_num_batched_tokens, settings.max_num_seqs),
        "enable_prefix_caching": True,
        "tensor_parallel_size": launch.devices,
        "distributed_executor_backend": "mp" if launch.devices > 1 else "uni",  # inside Ray it would pick Ray
        "worker_extension_cls": f"{__name__}.{WeightReceiver.__name__}",
        "disable_log_stats": True,
    }
    if launch.on_gpu:
        arguments |= {
            "enable_sleep_mode": True,
            "enforce_eager": settings.enforce_eager,
            "gpu_memory_utilization": (launch.weight_bytes + launch.cache_bytes) / launch.total_bytes,
        }
    else:
        arguments |= {
            "enforce_eager": True,
            "kv_cache_memory_bytes": launch.cache_bytes,
            "block_size": 32,
            "kernel_config": {"enable_jit_warmup": False},
        }
    return launch.with_own_options(arguments, [field.name for field in dataclasses.fields(AsyncEngineArgs)])


class VllmBackend:
    """The `Backend` for vLLM."""

    def __init__(self, launch: EngineLaunch) -> None:
        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**engine_arguments(launch)))
        # To bound the masks, vLLM's front end refuses any request that is greedy or has no top-k. The workers have
        # their own copy of this option, and `_bound_kept_sets` bounds the masks there.
        self._llm.model_config.return_sampling_mask = False
        # The bias comes before the penalty, top-k, top-p and the softmax, so none of them sees these tokens.
        self._logit_bias = dict.fromkeys(launch.placeholder_ids, -math.inf) or None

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
        parameters = VllmSamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=max(sampling.top_k, 0),
            repetition_penalty=sampling.repetition_penalty,
            stop_token_ids=sorted(sampling.stop_ids),
            ignore_eos=True,
            logit_bias=self._logit_bias,
            seed=seed,
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.CUMULATIVE if on_tokens else RequestOutputKind.FINAL_ONLY,
        )
        for _ in range(_IMAGE_ATTEMPTS):
            prompt = {"prompt_token_ids": prompt_ids, "cache_salt": salt}
            if images:
                # The first call waits, and a later request could then overtake the one with the pixel values.
                await self._llm.get_supported_tasks()
                prompt = prompt_with_images(self._llm.renderer, prompt_ids, images, salt)
            async for result in self._llm.generate(prompt, parameters, name):
                output = result.outputs[0]
                if on_tokens and not result.finished:
                    await on_tokens(output.token_ids)
            if not (images and output.finish_reason == "error" and not output.token_ids):
                break
            forget_images(self._llm.renderer, prompt)
        tokens = list(output.token_ids)
        logprobs = [entry[token].logprob for token, entry in zip(tokens, output.logprobs or [], strict=True)]
        spans = output.weight_versions or []
        versions = [int(span.version) for span in spans for _ in range(span.start, span.end)]
        kept_sets = None
        if sampling.records_kept_sets and tokens:
            kept_sets = KeptSets.from_lists(output.sampling_mask.token_ids)
            # Where a set is too large to record, the log-prob must be over the whole vocabulary. The set holds top_p
            # of the probability plus part of its least likely token's, which is under a thousandth.
            shift = math.log(sampling.top_p)
            logprobs = [value if size else value + shift for value, size in zip(logprobs, kept_sets.sizes, strict=True)]
        return PartialOutput(tokens, logprobs, versions, result.num_cached_tokens or 0, kept_sets)

    async def abort(self, names: list[str]) -> None:
        await self._llm.abort(names)

    async def freeze(self) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=False)

    async def thaw(self) -> None:
        await self._llm.resume_generation()

    async def label_weights(self, version: int) -> None:
        await self._llm.update_weight_version(str(version))

    async def drop_cache(self) -> None:
        # Unlike reset_prefix_cache, this waits until the aborted requests have let go of their blocks.
        await self._llm.pause_generation(mode="abort", clear_cache=True)
        await self._llm.resume_generation()

    async def sleep(self) -> None:
        await self._llm.sleep(level=2)

    async def wake_weights(self) -> None:
        await self._llm.wake_up(["weights"])

    async def wake_cache(self) -> None:
        await self._llm.wake_up(["kv_cache"])

    async def begin_sync(self) -> list[str]:
        return await self._on_ranks("rlcore_begin_sync")

    async def deliver(self, ipc_buckets: bytes) -> list[str]:
        return await self._on_ranks("rlcore_deliver", ipc_buckets)

    async def end_sync(self) -> list[str]:
        return await self._on_ranks("rlcore_end_sync")

    async def _on_ranks(self, method: str, *arguments: Any) -> list[str]:
        return [error for error in await self._llm.collective_rpc(method, args=arguments) if error]


class WeightReceiver:
    """vLLM adds these methods to its workers."""

    def rlcore_begin_sync(self: Any) -> str | None:
        model = self.model_runner.get_model()
        if self.model_config.return_sampling_mask:  # every engine has a sync before its first request
            _bound_kept_sets(self.model_runner.sampler)
        with set_current_vllm_config(self.vllm_config):
            return error_of(lambda: mark_parameters(model)) or error_of(lambda: start_reload(model))

    def rlcore_deliver(self: Any, ipc_buckets: bytes) -> str | None:
        with set_current_vllm_config(self.vllm_config):
            return error_of(lambda: load_ipc_bucket(self.model_runner.get_model(), ipc_buckets, self.device))

    def rlcore_end_sync(self: Any) -> str | None:
        def finish() -> None:
            model = self.model_runner.get_model()
            finish_reload(model, self.model_config, self.device)
            self.model_runner.on_target_weights_replaced()
            check_marks(model)

        with set_current_vllm_config(self.vllm_config):
            return error_of(finish)


def _bound_kept_sets(sampler: Any) -> None:
    """Makes vLLM's sampler report an empty set in place of one of over `MOST_KEPT_IDS` ids. Repeating it does nothing.

    Otherwise each token of a greedy or untruncated request would come with the ids of the whole vocabulary.
    """
    sampler_class = type(sampler)
    if hasattr(sampler_class.__call__, "bounds_kept_sets"):
        return
    sample = sampler_class.__call__

    def sample_and_bound(*arguments: Any, **keywords: Any) -> Any:
        output = sample(*arguments, **keywords)
        counts = output.sampling_mask_tensors.counts
        counts.masked_fill_(counts > MOST_KEPT_IDS, 0)
        return output

    sample_and_bound.bounds_kept_sets = True  # type: ignore[attr-defined]
    sampler_class.__call__ = sample_and_bound

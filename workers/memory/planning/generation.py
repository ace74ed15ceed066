"""The bytes that a rollout engine needs on one device."""

from dataclasses import dataclass
from typing import Self

from rlcore.settings.schema.rollout import RolloutSettings
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.types import MOST_KEPT_IDS
from workers.memory.device import GIB
from workers.memory.planning.activations import FLOAT32, Activations
from workers.memory.planning.hardware import Hardware
from workers.memory.planning.shapes import ModelShape
from workers.model.compiling import padded_token_count
from workers.rollout.external.footprint import external_footprint, state_bytes_per_token
from workers.rollout.native.limits import PAGE_SIZE, ROWS_SAMPLED_AT_ONCE, STATE_BYTES_AT_ONCE
from workers.rollout.native.scheduling.states import FEWEST_STATES
from workers.rollout.native.sizing import most_states

_USEFUL_SEQUENCES = 64  # of the longest kind. With less cache than this, offload costs less time than it wins
_PAGE_TOKENS = 192  # what rounding up to pages may add to a sequence
_GRAPH_OUTPUTS = 8  # each CUDA graph keeps its result. All sizes together have this many times the largest one's rows
_STATE_COPIES = 4.5  # that a recurrent layer holds of the states that it works on
_INT32 = 4
_INT64 = 8
_PENALTY_BYTES = 28  # for each earlier token of a sampled row: its position, its id and its score, in a few copies


@dataclass(frozen=True)
class EngineNeeds:
    weights: int
    token: int  # the KV cache of one token
    state: int  # the recurrent state of one sequence in the native engine's cache. The others count it in `token`
    processes: int  # held outside the worker at all times
    graphs: int  # held for as long as the weights are
    working: int  # for a prefill, a decode step or sampling. vLLM and SGLang take theirs out of the cache's share
    least_cache: int
    useful_cache: int
    full_cache: int  # more could not be used
    asked_cache: int | None  # from gpu_memory_utilization
    can_keep_weights: bool  # whether the engine can keep its weights while it sleeps

    @classmethod
    def of(
        cls, shape: ModelShape, settings: RolloutSettings, longest_sequence: int, hardware: Hardware, largest_image: int
    ) -> Self:
        width = hardware.width(settings.dtype)
        weights = width * shape.plain_parameters
        token = width * max(shape.layers - shape.recurrent.layers, 1) * shape.kv_width
        state = shape.recurrent.state(width)
        is_native = settings.name == "native"
        processes = graphs = working = working_in_cache = 0
        if is_native:
            graphs, working = _native_working_memory(shape, settings, width, longest_sequence)
            # A prefill has the features of its images, of which the first and the last may lie partly outside it.
            features = (settings.max_num_batched_tokens + 2 * largest_image) * shape.tower.features(width)
            working = features + max(working, largest_image * shape.tower.forward_temporaries(width))
        else:
            footprint = external_footprint(
                settings,
                devices=settings.engine_devices(hardware.workers_per_node),
                weight_bytes=weights,
                token_bytes=token + state_bytes_per_token(state, longest_sequence),
                kv_heads=shape.kv_heads,
                vocabulary=shape.vocabulary,
            )
            weights, token, processes = footprint.weights, footprint.token, footprint.processes
            state = 0
            # vLLM encodes all the images of a prefill together.
            placeholders = settings.max_num_batched_tokens + largest_image
            encoding = placeholders * (shape.tower.forward_temporaries(width) + shape.tower.features(width))
            working_in_cache = footprint.working + encoding if hardware.kind == "cuda" else 0

        sequence = (longest_sequence + _PAGE_TOKENS) * token
        least = sequence + FEWEST_STATES * state + working_in_cache // 4
        full = settings.max_num_seqs * sequence + most_states(settings.max_num_seqs) * state + 2 * working_in_cache
        useful = _USEFUL_SEQUENCES * sequence + most_states(_USEFUL_SEQUENCES) * state + working_in_cache
        useful = min(useful, full, max(hardware.total // 4, least))
        asked = None
        if settings.gpu_memory_utilization is not None:
            given = int(settings.gpu_memory_utilization * hardware.total)
            asked = min(given - weights, full)
        return cls(
            weights=weights,
            token=token,
            state=state,
            processes=processes,
            graphs=graphs,
            working=working,
            least_cache=least,
            useful_cache=useful,
            full_cache=full,
            asked_cache=asked,
            can_keep_weights=is_native,
        )

    def refusal_of_share(self, longest_sequence: int) -> str | None:
        """The error message if gpu_memory_utilization leaves no room for one sequence, and otherwise None."""
        if self.asked_cache is None or self.asked_cache >= self.least_cache:
            return None
        return (
            f"The run does not fit: the engine needs {(self.weights + self.least_cache) / GIB:.3g} GiB for its weights "
            f"and one sequence of {longest_sequence} tokens, and gpu_memory_utilization gives it "
            f"{(self.weights + self.asked_cache) / GIB:.3g} GiB.\n"
            f"Raise or unset {ROLLOUT}.gpu_memory_utilization, or lower data.max_response_length."
        )


def _native_working_memory(
    shape: ModelShape, settings: RolloutSettings, width: int, longest_sequence: int
) -> tuple[int, int]:
    """What stays allocated with the weights, and the larger of what a prefill and a decode pass need beside it.

    The first is the sequences' state and the CUDA graphs. A pass also runs once outside them before it is captured.
    """
    each = Activations(shape, width, longest_sequence, group_size=0, on_gpu=True)
    rows = settings.max_num_seqs
    decode = rows * (each.forward_temporaries + each.layer_input)
    layer_state = shape.recurrent.layer_state(width)
    decode += int(_STATE_COPIES * min(rows * layer_state, max(STATE_BYTES_AT_ONCE, layer_state)))

    # A long prompt's later chunks read the earlier ones' keys from the cache.
    prefill = padded_token_count(settings.max_num_batched_tokens) * each.forward_temporaries + each.attention_scores
    prefill += longest_sequence * 2 * FLOAT32 * shape.kv_width

    # The output layer's result, the logits and the sampler's list of candidates. A scale or a soft cap makes copies.
    copies = 4 if shape.transforms_logits else 2
    sampled_rows = min(rows, ROWS_SAMPLED_AT_ONCE)
    sampling = sampled_rows * shape.vocabulary * (width + copies * FLOAT32)
    if any(draw.top_p < 1 or draw.top_k > 0 for draw in (settings, settings.val_kwargs)):
        sampling += rows * (1 + _GRAPH_OUTPUTS) * MOST_KEPT_IDS * _INT32

    state = rows * -(-longest_sequence // PAGE_SIZE["cuda"]) * _INT64
    decode += state  # a pass gathers its rows of the page table
    if settings.repetition_penalty != 1:
        state += rows * longest_sequence * _INT32
        sampling += sampled_rows * longest_sequence * _PENALTY_BYTES
    graphs = 0 if settings.enforce_eager else decode + sampling
    return state + graphs, max(prefill, decode + sampling)

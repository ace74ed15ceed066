import asyncio
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlcore.errors import UserError
from rlcore.rewards.verl_api.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, DictConfigWrap
from rlcore.tools.agent_loops import load_agent_loops
from rlcore.tools.loop_rows import LoopOutputError, row_of_output
from rlcore.turns import Turn, training_rows
from rlcore.types import Completion
from tests.rlcore.tools.conftest import task_of
from tests.support.modeling.models import EOS, make_tokenizer
from tests.support.settings import settings_of

LOOPS = """
    from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
    from verl.experimental.agent_loop.tool_parser import ToolParser
    from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
    from verl.utils.profiler import simple_timer
    from verl.workers.rollout.replica import TokenOutput
    import json

    class TwoTurns(AgentLoopBase):
        def __init__(self, *args, tools, judge, half=None, **kwargs):
            super().__init__(*args, **kwargs)
            self.tool, self.judge, self.half = tools.tools[0], judge, half
            self.parser = ToolParser.get_tool_parser(self.rollout_config.multi_turn.format, self.tokenizer)

        async def run(self, sampling_params, **row):
            messages, metrics = row["raw_prompt"], {}
            ids = prompt = await self.ct_build_initial_tokens(messages)
            with simple_timer("generate_sequences", metrics):
                params = sampling_params | {"temperature": 0.1, "max_tokens": 5, "stop": "."}
                first: TokenOutput = await self.server_manager.generate("id", prompt_ids=ids, sampling_params=params)
            merged, mask, _ = await self.ct_merge_assistant_token(ids, first.token_ids, [])
            content, (call,) = await self.parser.extract_tool_calls(first.token_ids, [self.tool.tool_schema])
            messages.append({"role": "assistant", "content": content})
            reply = {"role": "tool", "content": await self.tool.call(json.loads(call.arguments))}
            merged, mask, _ = await self.ct_merge_context_msg(messages, [*messages, reply], merged.token_ids, mask)
            params = sampling_params | {"stop_token_ids": [21]}
            second = await self.server_manager.generate("id", prompt_ids=merged.token_ids, sampling_params=params)
            merged, mask, _ = await self.ct_merge_assistant_token(merged.token_ids, second.token_ids, mask)
            seen = {"truth": row["reward_model"]["ground_truth"], "length": self.rollout_config.response_length}
            return AgentLoopOutput(
                prompt_ids=prompt, response_ids=merged.token_ids[len(prompt):], response_mask=mask, metrics=metrics,
                reward_score=float(self.half), num_turns=4, extra_fields=seen | {"note": self.judge.note},
            )

    @register("old")
    class ForVerl05(AgentLoopBase):
        @classmethod
        def init_class(cls, config, tokenizer):
            if not cls._class_initialized:
                cls._class_initialized = True
                cls.limit = config.actor_rollout_ref.rollout.response_length

        async def run(self, messages, sampling_params):
            prompt = await self.loop.run_in_executor(None, self.tokenizer.apply_chat_template, messages)
            ids = await self.server_manager.generate(request_id="id", prompt_ids=prompt, sampling_params={})
            ids = ids[: self.limit]
            return AgentLoopOutput(prompt_ids=prompt, response_ids=ids, response_mask=[1] * len(ids), metrics={})

    class Changed(ToolAgentLoop): ...
    class NeedsMore(TwoTurns): ...
"""
LISTING = r"""
- name: two
  _target_: loops.TwoTurns
  judge: {note: '\${kept}'}
  half: {_target_: fractions.Fraction, numerator: 1, denominator: 2}
"""


def sampled(token_ids, version=0, finish_reason="stop"):
    return Completion(0, token_ids, [-token / 100 for token in token_ids], [version] * len(token_ids), finish_reason)


@pytest.fixture
def load_loops(user, runner, load):
    def shout(text: str):
        return text * 2

    def parse_calls(call_format, token_ids, schemas):
        return call_format, [(schemas[0]["function"]["name"], {"text": "hi"})]

    def load_listing(listing, *overrides, on_overridden=None):
        user.write({"loops.py": LOOPS, "loops.yaml": listing})
        return load_agent_loops(
            str(user.root / "loops.yaml"),
            settings_of(*overrides),
            make_tokenizer(),
            runner,
            toolbox=load({}, [shout]),
            parse_calls=parse_calls,
            on_overridden=on_overridden,
        )

    return load_listing


def run_scripted(loop, completions, task):
    asked = []

    async def generate(prompt_ids, max_tokens=None, stop=(), stop_ids=()):
        asked.append(SimpleNamespace(prompt_ids=prompt_ids, max_tokens=max_tokens, stop=stop, stop_ids=stop_ids))
        return completions[len(asked) - 1]

    return asyncio.run(loop.run(task, {"temperature": 1.0, "top_p": 1.0}, generate)), asked


def test_a_loop_for_verl_09_gives_the_row_that_its_turns_make(load_loops):
    overridden = []
    loops = load_loops(LISTING, "data.max_response_length=77", on_overridden=overridden.append)
    task = task_of()
    result, asked = run_scripted(loops["two"], [sampled([10, 11, EOS]), sampled([20, 21], version=1)], task)
    turns = [Turn(asked[0].prompt_ids, sampled([10, 11, EOS])), Turn(asked[1].prompt_ids, sampled([20, 21], version=1))]
    assert result.rows == training_rows(turns)
    assert make_tokenizer().decode(asked[1].prompt_ids) == "u:go a:hi</s> t:hihi a:"
    assert (asked[0].max_tokens, asked[0].stop, overridden) == (5, (".",), ["temperature"])
    assert asked[1].stop_ids == [21]
    assert (result.score, result.num_turns, result.num_generations, result.truncated) == (0.5, 4, 2, False)
    assert result.extra_fields == {"truth": "42", "length": 77, "note": "${kept}"} and len(task.messages) == 1


def test_a_registered_loop_for_verl_05_runs_and_is_truncated(load_loops):
    loop = load_loops(LISTING, "data.max_response_length=2")["old"]
    result, _ = run_scripted(loop, [sampled([10, 11, EOS])], task_of())
    assert (result.rows[0].logprobs, result.truncated, result.score) == ([-0.1, -0.11], True, None)


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("name: two", "must be a list"),
        ("- _target_: loops.TwoTurns", "loop 1 must have a `name`"),
        ("- name: two", "_target_ must name a class"),
        (f"{LISTING}\n{LISTING}", "loop 2 has the name two"),
        ("- {name: two, _target_: loops.Changed}", "ToolAgentLoop cannot be named or subclassed"),
        ("- {name: two, _target_: loops.NeedsMore}", "NeedsMore cannot be constructed.*'judge'"),
    ],
)
def test_a_loop_that_cannot_be_used_is_refused_with_the_cause(load_loops, listing, message):
    with pytest.raises(UserError, match=message):
        load_loops(listing)


@pytest.mark.parametrize(
    ("prompt_ids", "response_ids", "mask", "message"),
    [
        ([1], [10, 12], [1, 1], "token 1 of the response"),
        ([1], [10, 11, 5], [1, 1, 1], "token 2 of the response"),
        ([1, 5], [10, 11], [1, 1], "token 0 of the response"),
        ([1], [10, 11], [1], "a 0 or a 1 for each of the 2"),
    ],
)
def test_a_trained_token_must_have_been_sampled_in_its_context(prompt_ids, response_ids, mask, message):
    output = AgentLoopOutput(prompt_ids=prompt_ids, response_ids=response_ids, response_mask=mask)
    with pytest.raises(LoopOutputError, match=message):
        row_of_output(output, [Turn([1], sampled([10, 11]))], max_response_length=9)


def test_a_loop_may_keep_one_of_several_samples_and_mask_part_of_it():
    turns = [Turn([1], sampled([10, 11, 12], version=3)), Turn([1], sampled([10, 15], version=4))]
    output = AgentLoopOutput(prompt_ids=[1], response_ids=[10, 11, 12], response_mask=[1, 0, 1])
    row, truncated = row_of_output(output, turns, max_response_length=9)
    assert (row.logprobs, row.weight_versions, truncated) == ([-0.1, 0, -0.12], [3, 3, 3], False)


@pytest.mark.parametrize("role", ["tool", "user"])
@pytest.mark.parametrize(
    ("template", "ends"),
    [
        ("qwen2_5", ["<|im_end|>"] * 2),
        ("qwen3", ["<|im_end|>"] * 2),
        ("llama3_1", ["<|eot_id|>"] * 2),
        ("gptoss", ["<|call|>", "<|return|>"]),
    ],
)
def test_new_messages_get_the_tokens_that_a_real_template_gives_them(template, ends, role):
    trl = find_spec("trl") or pytest.skip("the templates come with trl")
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", extra_special_tokens=[*ends, "<|end|>"]
    )
    tokenizer.chat_template = (Path(trl.origin).parent / "chat_templates" / f"{template}.jinja").read_text()

    class Loop(AgentLoopBase):
        run = None

    loop = Loop(DictConfigWrap(OmegaConf.create({"actor_rollout_ref": {"rollout": {}}, "data": {}})), None, tokenizer)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": "LAST"}}}
    turn = {"content": "", "tool_calls": [call]} if role == "tool" else {"content": "LAST"}
    previous = [{"role": "user", "content": "Question"}, {"role": "assistant", **turn}]
    updated = [*previous, {"role": role, "content": "Reply"}]
    end = ends[role == "user"]
    merged, mask, _ = asyncio.run(loop.ct_merge_context_msg(previous, updated, tokenizer.encode(end), [1]))
    rendered = tokenizer.apply_chat_template(updated, tokenize=False, add_generation_prompt=True).partition("LAST")[2]
    closing = end if end in rendered else "<|end|>"  # gpt-oss closes an answer in the history with another token
    assert tokenizer.decode(merged.token_ids) == end + rendered.partition(closing)[2]
    assert mask == [1] + [0] * (len(merged.token_ids) - 1)

import pytest

from rlcore.errors import UserError
from tests.rlcore.tools.conftest import module_of, play, task_of

CLASSES = """
    import asyncio
    from verl.experimental.agent_loop.tool_agent_loop import AgentData
    from verl.tools.base_tool import BaseTool, OpenAIFunctionToolSchema
    from verl.tools.schemas import ToolResponse
    from verl.utils.rollout_trace import rollout_trace_op

    events = []

    class Current(BaseTool):
        async def create(self, instance_id=None, **kwargs):
            events.append(("create", kwargs["create_kwargs"].pop("truth", None)))
            return "id", ToolResponse()

        @rollout_trace_op
        async def execute(self, instance_id, parameters, agent_data: AgentData):
            if parameters.pop("hang", False):
                await asyncio.sleep(1000)
            if "image" in parameters:
                return ToolResponse(image=["pixels"]), 0.0, {}
            agent_data.extra_fields["calls"] = agent_data.extra_fields.get("calls", 0) + 1
            return ToolResponse(text=self.config["greeting"] + agent_data.messages[0].pop("content")), 0.25, {}

        async def release(self, instance_id, **kwargs):
            events.append(("release", instance_id))
            if self.config.get("fragile"):
                raise OSError("cannot release")

    class Old(BaseTool):
        async def create(self, instance_id, truth=None):
            self.state = {instance_id: truth}
            return instance_id

        async def execute(self, instance_id, parameters, step):
            self.state[instance_id] += step
            return f"now {self.state[instance_id]}", 0.0, {}

        async def calc_reward(self, instance_id, scale):
            return self.state[instance_id] * scale

        async def release(self, instance_id, note):
            events.append((note, self.state.pop(instance_id)))

    class OwnSchema(BaseTool):
        def get_openai_tool_schema(self):
            return OpenAIFunctionToolSchema(type="function", function={"name": "own", "description": "Its own."})
"""
SCHEMA = {
    "type": "function",
    "function": {
        "name": "tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {"words": {"type": "array", "items": {"type": "string"}}}},
    },
}


def listing(class_name="tools.Current", config="type: native, greeting: 'hi '", schema=SCHEMA):
    return f"tools:\n- class_name: {class_name}\n  config: {{{config}}}\n  tool_schema: {schema or 'null'}\n"


@pytest.fixture
def load_yaml(load):
    return lambda text, **settings: load({"tools.py": CLASSES, "t.yaml": text}, tool_config_path="t.yaml", **settings)


def test_a_tool_for_verl_09_has_an_instance_for_each_call_and_cannot_change_the_row(load_yaml, user):
    toolbox = load_yaml(listing())
    task = task_of({"tools_kwargs": {"tool": {"create_kwargs": {"truth": 7}, "execute_kwargs": None}}})
    results, _, session = play(toolbox, ("tool", {}), ("tool", {}), task=task)
    assert [(result.text, result.reward) for result in results] == [("hi go", 0.25)] * 2
    assert module_of(toolbox, "tool").events == [("create", 7), ("release", "id"), ("create", None), ("release", "id")]
    assert session.extra_fields == {"calls": 2} and session.schemas == [SCHEMA]
    assert task.extra_info["tools_kwargs"]["tool"]["create_kwargs"] == {"truth": 7} and task.messages[0]["content"]
    assert toolbox.source_files == [user.root / "t.yaml", user.root / "tools.py"]


def test_a_tool_for_verl_05_keeps_its_instance_for_the_episode(load_yaml):
    toolbox = load_yaml(listing("tools.Old"))
    options = {
        "create_kwargs": {"truth": 10},
        "execute_kwargs": {"step": 2},
        "calc_reward_kwargs": {"scale": 0.5},
        "release_kwargs": {"note": "released"},
    }
    results, reward, session = play(
        toolbox, ("tool", {}), ("tool", {}), task=task_of({"tools_kwargs": {"tool": options}})
    )
    assert [result.text for result in results] == ["now 12", "now 14"]
    assert reward is None and session.extra_fields == {"rollout_reward_scores": {"tool": 7}}
    assert module_of(toolbox, "tool").events == [("released", 14)]


def test_an_instance_is_released_after_a_timeout(load_yaml):
    toolbox = load_yaml(listing(), tool_timeout_seconds=0.3)
    arguments = {"hang": True}
    (result,), _, _ = play(toolbox, ("tool", arguments))
    assert result.error == "timeout" and arguments == {"hang": True}
    assert module_of(toolbox, "tool").events[-1] == ("release", "id")


def test_a_failed_release_keeps_the_result_and_an_image_is_an_error(load_yaml, caplog):
    toolbox = load_yaml(listing(config="greeting: '', fragile: true"))
    (text, image), _, _ = play(toolbox, ("tool", {}), ("tool", {"image": 1}))
    assert (text.text, text.error) == ("go", None) and "cannot release" in caplog.text
    assert image.error == "exception" and "only text" in image.text


def test_a_class_can_bring_its_schema(load_yaml):
    (schema,) = load_yaml(listing("tools.OwnSchema", schema=None)).schemas_for({}, {})
    assert schema == {"type": "function", "function": {"name": "own", "description": "Its own."}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(load, user, encoding):
    (user.root / "t.yaml").write_text(listing(config="greeting: é"), encoding=encoding, newline="\r\n")
    (result,), _, _ = play(load({"tools.py": CLASSES}, tool_config_path="t.yaml"), ("tool", {}))
    assert result.text == "égo"


def test_a_recipe_in_a_checkout_of_verl_gets_our_base_classes_and_the_checkouts_tools(load, user, monkeypatch):
    files = {
        "verl/utils/reward_score/__init__.py": "",
        "verl/utils/rollout_trace.py": "import weave",
        "verl/tools/__init__.py": "",
        "verl/tools/bundled.py": CLASSES,
        "recipe/mine/tool.py": "from verl.tools.bundled import Current",
        "recipe/mine/config/t.yaml": listing("recipe.mine.tool.Current"),
    }
    monkeypatch.chdir(user.root)
    (result,), _, _ = play(load(files, tool_config_path="recipe/mine/config/t.yaml"), ("tool", {}))
    assert result.text == "hi go"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must have a list `tools`"),
        ("tools: [", "Cannot read .*t.yaml"),
        ("tools: [tools.Current]", "tool 1 must have the keys"),
        (listing(config="key: '${oc.env:NOT_SET_ANYWHERE}'"), "NOT_SET_ANYWHERE"),
        (listing().replace("tool_schema", "toolschema"), "Did you mean tool_schema"),
        (listing("Current"), "MODULE.CLASS"),
        (listing("absent.inner.Current"), "there is no module absent.inner"),
        (listing("tools.Curent"), "Did you mean Current"),
        (listing("tools.ToolResponse"), "no method execute"),
        (listing(schema=None), "Current cannot be constructed.*no schema"),
        (listing(schema={"type": "function", "function": {"name": "x"}}), "tool_schema.function.description"),
        (listing(config="type: mcp"), "MCP tools are not supported.*function_tool_path"),
        (listing("verl.tools.gsm8k_tool.Gsm8kTool"), "removed its own tools in 0.8. Copy its file"),
        (listing("verl.tools.sandbox_fusion_tools.SandboxFusionTool"), "builtin_tools=python"),
    ],
)
def test_a_mistake_in_the_yaml_file_is_named(load_yaml, text, message):
    with pytest.raises(UserError, match=message):
        load_yaml(text)

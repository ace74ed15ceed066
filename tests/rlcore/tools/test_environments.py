import asyncio

import pytest

from rlcore.data.errors import DataError
from rlcore.errors import UserError
from tests.rlcore.tools.conftest import play, task_of
from tests.support.user_files import REPOSITORY

GAMES = """
    import sqlite3, threading

    class Database:
        def reset(self, numbers, **row):
            assert "environment" not in row
            self._connection = sqlite3.connect(":memory:")  # it may be used only on the thread that made it
            self._connection.execute(f"create table t as select {numbers.pop()} as n")

        def query(self, sql: str):
            return self._connection.execute(sql).fetchall()

        def hang(self):
            threading.Event().wait(5)

        @staticmethod
        def echo(text: str):
            return text

        @property
        def not_a_tool(self):
            raise AssertionError

    class Counter:
        async def reset(self, start=0):
            await asyncio.sleep(0)
            self.count = start + 0
            return [{"type": "text", "text": "Count."}]

        async def add(self):
            self.count += 1

        async def get_reward(self):
            return self.count or None

    import asyncio
    BOTH = {"sql": Database, "count": lambda: Counter()}
"""


@pytest.fixture
def load_games(load):
    return lambda name, **more: load({"games.py": GAMES}, environment_path="games.py", environment_name=name, **more)


def test_overlapping_episodes_of_the_example_game_each_have_their_own_number(load):
    toolbox = load({}, environment_path=REPOSITORY / "examples/agents/guessing_environment.py")

    async def binary_search(secret):
        async with toolbox.open(task_of(secret=secret), []) as session:
            assert "1 to 100" in session.prompt_suffix
            low, high = 1, 100
            while (hint := (await session.call("guess", {"number": (low + high) // 2})).text) != "Correct.":
                low, high = ((low + high) // 2 + 1, high) if hint == "Higher." else (low, (low + high) // 2 - 1)
            return (low + high) // 2, await session.final_reward()

    async def episodes():
        return await asyncio.gather(*map(binary_search, [1, 37, 50, 100]))

    assert toolbox.gives_reward and asyncio.run(episodes()) == [(1, 1), (37, 1), (50, 1), (100, 1)]
    results, reward, _ = play(toolbox, *[("guess", {"number": n}) for n in range(1, 9)], task=task_of(secret=8))
    assert (results[-1].text, reward) == ("The game is over.", 0)


def test_the_environment_column_chooses_from_a_dict(load_games):
    toolbox = load_games("BOTH")
    task = task_of(environment="sql", numbers=[5])
    results, reward, session = play(toolbox, ("query", {"sql": "select n from t"}), ("add", {}), task=task)
    assert [schema["function"]["name"] for schema in session.schemas] == ["echo", "hang", "query"]
    assert (results[0].text, results[1].error, reward, session.prompt_suffix) == ("[(5,)]", "unknown_tool", None, None)
    assert task.columns["numbers"] == [5] and not toolbox.gives_reward
    _, reward, session = play(toolbox, ("add", {}), task=task_of(environment="count", start=3, unused=1))
    assert (reward, session.prompt_suffix) == (4, "Count.")


def test_an_episode_goes_on_after_a_method_hangs(load_games):
    toolbox = load_games("Database", tool_timeout_seconds=0.3)
    results, _, _ = play(toolbox, ("hang", {}), ("echo", {"text": "on"}), task=task_of(numbers=[1]))
    assert [result.error for result in results] == ["timeout", None]


def test_a_failure_in_reset_or_get_reward_is_raised(load_games):
    with pytest.raises(TypeError, match="concatenate"):
        play(load_games("Counter"), task=task_of(start="text"))
    with pytest.raises(ValueError, match="get_reward's result must be a finite number, and is None"):
        play(load_games("Counter"))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "'environment' has no value, and must be one of: sql, count"),
        ({"environment": "counts"}, "Did you mean count"),
        ({"environment": "sql"}, "Database.reset needs the column 'numbers'"),
    ],
)
def test_a_row_that_fits_no_environment_is_refused(load_games, columns, message):
    with pytest.raises(DataError, match=message):
        load_games("BOTH").schemas_for(columns, {})


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (GAMES, None, "several environments: Counter, Database"),
        (GAMES, "Countr", "Did you mean Counter"),
        ("class Game: ...", None, "no class with a reset method"),
        ("class Game: ...", "Game", "Game has no reset method"),
        ("class Game:\n def __init__(self, url): ...\n def reset(self): ...", None, "no arguments.*'url'"),
        ("Game = 3", "Game", "must be a class"),
    ],
)
def test_an_environment_that_cannot_be_used_is_refused_with_the_cause(load, source, name, message):
    with pytest.raises(UserError, match=message):
        load({"games.py": source}, environment_path="games.py", environment_name=name)

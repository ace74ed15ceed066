import sys

import pyarrow.parquet as pq
import pytest


@pytest.fixture
def run(monkeypatch, tmp_path):
    """`run(command, *arguments)`: the rows that it wrote, by split."""

    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["prep", "--local_save_dir", str(tmp_path / "out"), *map(str, arguments)])
        command.main()
        return {path.stem: pq.read_table(path).to_pylist() for path in tmp_path.glob("out/*")}

    return run


@pytest.fixture
def refusal(run, tmp_path, capsys):
    """`refusal(command, *arguments)`: its error, once it has exited 2 and written nothing."""

    def refusal(command, *arguments):
        with pytest.raises(SystemExit, match="2"):
            run(command, *arguments)
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    return refusal

import json

import pytest
from sklearn.datasets import load_iris

from gramian.cli.main import main


def refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


class Program:
    """The command line, run in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, line):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        return ended.value.code, *self.capsys.readouterr()

    def text(self, line):
        status, out, err = self.run(line)
        assert status == 0, err
        return " ".join(out.split())

    def json(self, line):
        return json.loads(self.text(f"{line} --json"), parse_constant=refuse_constant)


@pytest.fixture
def gramian(tmp_path, monkeypatch, capsys):
    """The program, in a folder that holds iris.csv and its first rows of each species as few.csv."""
    monkeypatch.chdir(tmp_path)
    iris = load_iris(as_frame=True)
    table = iris.data.assign(species=iris.target_names[iris.target])
    table.to_csv("iris.csv", index=False)
    table.iloc[::10].to_csv("few.csv", index=False)
    return Program(capsys)

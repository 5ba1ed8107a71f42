"""Parsing and validation of the CSV file of --scale."""

import pytest

from grouplearn import UsageError
from grouplearn.report.data.scales import read_scales


def read_bytes_as_scales(tmp_path, content):
    (tmp_path / "scales.csv").write_bytes(content)
    return read_scales(str(tmp_path / "scales.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "task,low,high\nCartPole-v1,-0.5,1000\n",
        "\ufefftask, low, high\r\nCartPole-v1, -0.5, 1000\r\n",
        "task;low;high\nCartPole-v1;-0.5;1000",
        "task;low;high\nCartPole-v1;-0,5;1000",
        "task\tlow\thigh\rCartPole-v1\t−0.5\t1e3\r",
        "Task,LOW,High\ncartpole-V1,-0.5,1000",
        "task ,low ,high \nCartPole-v1 ,-0.5 ,1000\u00a0",
        "\ntask,low,high,\n\n,,,\nCartPole-v1,-0.5,1000,\n  \n",
        'Scores; from a paper\nhigh,note,task,low\n"1000","a, b",CartPole-v1,-.5',
        ",task,low,high\n0,CartPole-v1,-0.5,1000",
    ],
)
def test_formatting_does_not_change_scales(tmp_path, text):
    assert read_bytes_as_scales(tmp_path, text.encode()) == {"cartpole-v1": (-0.5, 1000)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"task,low,high\nB,0,1\nA,0,1,000", r"line 3 \(A,0,1,000\) has more values"),
        (b"task,low,high,\nA,0,1,000", "line 2 .* has more values"),
        (b'task,low,high\nA,0,"1,000"', "line 2 .* 1,000 is ambiguous"),
        (b"task;low;high\nA;0;1.000", "line 2 .* 1.000 is ambiguous"),
        (b"task,low,high\nA,0,1 000", "line 2 .* must be numbers"),
        (b"task,low,high\na,0", "line 2 .* must be numbers"),
        (b"task,low,high\na,0,nan", "finite"),
        (b"task,low,high\na,0,1e999", "finite"),
        (b"task,low,high\n,0,1", "line 2 .* names no task"),
        (b"task,low,high\na,1,1", "low must be under high"),
        (b"task,low,high\na,0,1\nA,0,2", "line 3 .* twice"),
        (b"task,low,high,high\na,0,1,2", "column high twice"),
        (b"name,min,max\na,0,1", "needs the header"),
        (b"task,low,high\n", "needs a row"),
        ("task,low,high\na,0,1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_scale_file_is_rejected(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read_bytes_as_scales(tmp_path, content)

"""The name of a job that was given none."""

import os
import re
import subprocess
import sys

import pytest

from switchsum import job_names

SHOW = "from switchsum import job_names; print(job_names.for_this_process())"


def stem(name):
    return re.fullmatch(r"(.+)-[0-9a-f]{6}", name.strip())[1]


@pytest.mark.parametrize(
    ("arguments", "slurm", "expected"),
    [
        ("tools/train.py --config other.py", "", "train"),
        ("-m tools.train", "", "train"),
        ("-m tools", "", "tools"),
        ("-", "", "job"),
        ("-c", "", "job"),
        ("tools/train.py", "4711", "slurm-4711"),
    ],
)
def test_a_process_names_its_job(arguments, slurm, expected, tmp_path):
    (tmp_path / "tools").mkdir()
    for file in "train.py", "__main__.py":
        (tmp_path / "tools" / file).write_text(SHOW)
    command = [sys.executable, *arguments.split(), *[SHOW] * (arguments == "-c")]
    env = os.environ | {"SLURM_JOB_ID": slurm}
    name = subprocess.check_output(command, input=SHOW, text=True, cwd=tmp_path, env=env)
    assert stem(name) == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["python", "-u", "a/b/train.py", "other.py"], "train"),
        (["python", "-m", "tools.train", "other.py"], "train"),
        (["python", "-m", "torch.distributed.run", "--standalone", "train.py"], "train"),
        (["python", "-c", "import train.py"], "job"),
        (["true"], "job"),
        (["./-my résumé (2).py"], "my_resume_2"),
        (["模型.py"], "job"),
        (["caf\udce9.py"], "caf"),
        (["x" * 300 + ".sh"], "x" * 24),
    ],
)
def test_a_command_names_its_job(command, expected):
    assert stem(job_names.for_command(command)) == expected


def test_two_runs_have_different_names():
    assert len({job_names.for_this_process() for _ in range(3)}) > 1

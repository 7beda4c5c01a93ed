"""The README's first command and its code, from a wheel, outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from tests.cluster.servers import ROOT, run_python
from tests.tiny import write_topics


def test_first_command_and_code_run_from_a_wheel(tmp_path):
    readme = (ROOT / "README.md").read_text()
    source = tmp_path / "source"
    shutil.copytree(ROOT / "fewshot", source / "fewshot", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    site = tmp_path / "site"
    offline_flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline_flags, "--target", site, source], check=True)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info" and path.name != "bin"] == ["fewshot"]

    def run_command(*command):
        env = os.environ | {"PYTHONPATH": str(site)}
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    assert run_command(sys.executable, "-c", "import fewshot; print(fewshot.__file__)").startswith(str(site))
    first_command = shlex.split(re.search(r"^\./run (train .*?)#", readme, re.M)[1])
    output = run_command(site / "bin" / "fewshot", *first_command, "--steps=8")
    trained, untrained = map(float, re.findall(r"([\d.]+)% ±", output))
    assert trained > untrained and "tensorboard --logdir" in output
    assert "forgotten password" in run_command(sys.executable, "-c", re.search(r"```python\n(.*?)```", readme, re.S)[1])


def test_python_api_page_runs(fork_server, tmp_path):
    write_topics(tmp_path / "tickets.jsonl")
    script = re.search("```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)[1]
    script += """
import json, signal
assert result == json.load(open("runs/first/result.json")) and scores["shots"] == 2 and vectors.shape == (1, 384)
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
"""
    (tmp_path / "driver.py").write_text(script)
    process = run_python(tmp_path / "driver.py", cwd=tmp_path, env=fork_server.env)
    assert process.returncode == 0, process.stderr

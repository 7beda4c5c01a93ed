"""Runs the Ray Serve deployment of docs/serving.md."""

import json
import re
import signal
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from fewshot import Classifier
from tests.classifier.tasks import BANKING_ROWS
from tests.cluster.servers import BIN, ROOT, TIMEOUT_SECONDS, kill_process_tree, wait_until
from tests.conftest import find_free_port


def test_documented_deployment_matches_the_classifier(cluster, tiny_bert, tmp_path):
    classifier = Classifier(tiny_bert, steps=0).fit(*BANKING_ROWS)
    classifier.save(tmp_path / "tickets")
    page = (ROOT / "docs" / "serving.md").read_text()
    (source,) = [block for block in re.findall("```python\n(.*?)```", page, re.S) if "serve.deployment" in block]
    directory = tmp_path / "service"
    directory.mkdir()
    (directory / "app.py").write_text(source)
    (command,) = re.findall("^serve run .*", page, re.M)
    port, log = find_free_port(), tmp_path / "serve.log"

    def post_request(body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/", json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=TIMEOUT_SECONDS
        ) as response:
            return json.load(response)

    env = cluster.env | {"PYTHONUNBUFFERED": "1"}
    start = [BIN / "serve", "start", "--http-host=127.0.0.1", f"--http-port={port}"]
    subprocess.run(start, env=env, check=True)
    with log.open("w") as output:
        arguments = command.replace("$PWD", str(directory)).split()
        server = subprocess.Popen(
            [BIN / arguments[0], *arguments[1:]], cwd=directory, env=env, stdout=output, stderr=output
        )
    try:
        wait_until(lambda: "is ready at" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        with ThreadPoolExecutor(8) as pool:
            responses = list(pool.map(post_request, [{"text": text} for text in BANKING_ROWS[0]]))
        assert responses == [
            {
                "prediction": result.label,
                "confidence": pytest.approx(result.confidence, abs=1e-4),
                "in_scope": result.in_scope,
            }
            for result in classifier.classify(BANKING_ROWS[0])
        ]
        with pytest.raises(urllib.error.HTTPError, match="422"):
            post_request({"text": ["not", "one"]})
    finally:
        server.send_signal(signal.SIGINT)  # the server then removes its deployment from the shared cluster
        try:
            server.wait(TIMEOUT_SECONDS)
        finally:
            kill_process_tree(server)

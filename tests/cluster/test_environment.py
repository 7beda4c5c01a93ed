import os
import subprocess
import sys

import pytest

from fewshot.cluster.environment import set_environment_defaults


@pytest.mark.parametrize(
    ("variables", "is_local"), [({}, True), ({"RAY_ADDRESS": "auto"}, False), ({"RAY_RAYLET_PID": "1"}, False)]
)
def test_only_a_local_driver_restricts_collectives_to_loopback(monkeypatch, variables, is_local):
    monkeypatch.setattr(os, "environ", dict(variables))
    set_environment_defaults()
    assert ("NCCL_SOCKET_IFNAME" in os.environ) == is_local
    assert os.environ["RAY_TRAIN_ENABLE_STATE_TRACKING"] == ("0" if is_local else "1")


def test_controller_module_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, fewshot.cluster.compat; assert 'torch' not in sys.modules"], check=True
    )

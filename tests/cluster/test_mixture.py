"""A sweep over a mixture of plain files, on a cluster and S3."""

import pytest

from fewshot.storage import parse_uri
from tests.cluster.servers import run_fewshot
from tests.mixtures import OVERRIDES, write_mixture
from tests.runs import SMALL_RUN, format_flags


@pytest.mark.slow
def test_sweep_ranks_trials_on_held_out_datasets(cluster, cluster_bucket, tmp_path, tiny_bert):
    write_mixture(tmp_path)
    (tmp_path / "space.yaml").write_text("recipe: general\nalpha: [0.3]\n")
    overrides = SMALL_RUN | OVERRIDES | {"space": "space.yaml", "out": f"{cluster_bucket}/sweep", "encoder": tiny_bert}
    process = run_fewshot("tune", *format_flags(overrides), env=cluster.env, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    sweep = parse_uri(overrides["out"])
    result, trials = (sweep / "best" / "result.json").read_json(), (sweep / "trials.json").read_json()["trials"]
    assert len(trials) == 2 and result["valid"]["accuracy"] >= max(trial["accuracy"] for trial in trials) - 1e-6
    assert len(result["datasets"]) == 4 and "held_out/0-shot" in process.stdout

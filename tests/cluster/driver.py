"""Drivers that need more than the command line. Run as `python driver.py FUNCTION ARGUMENT...`."""

import json
import sys
from pathlib import Path

from fewshot.cli import main
from fewshot.cluster import resources
from fewshot.cluster.launch import launch_job
from fewshot.cluster.runtime import connect_ray
from fewshot.cluster.trials import run_trials
from fewshot.data.dataset import Dataset
from fewshot.storage import parse_uri
from fewshot.training.job import TrainingJob
from fewshot.training.run import prepare_run
from fewshot.tuning.space import SearchSpace
from fewshot.tuning.sweep import Sweep


def run_with_external_autoscaler(*arguments):
    """Run a command as if the cluster's autoscaler ran outside the head, and so might still start a node."""
    resources.get_autoscaler_nodes = lambda: None
    sys.exit(main(arguments))


def write_ray_results(space_path, data_path, output_uri):
    """Run the space's default trial on Ray Train and its sweep on Ray Tune, and write their results to results.json."""
    space, dataset, output = SearchSpace.read(space_path, {}), Dataset(parse_uri(data_path)), parse_uri(output_uri)
    with connect_ray():
        workers = resources.plan_workers(space.config, 2)
        job = TrainingJob(prepare_run(output / "run", space.config, dataset, 1), output / "run", dataset, False)
        result = launch_job(job, workers, lambda _: False)
        grid = run_trials(Sweep(output / "sweep", space, dataset, 2), job.config, workers, 1)
    result.checkpoint.to_directory("checkpoint")
    summary = {
        "metrics": result.metrics,
        "best_checkpoint": result.get_best_checkpoint("accuracy", "max").path,
        "trials": [{"config": trial.config, "metrics": trial.metrics} for trial in grid],
    }
    Path("results.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

"""The Python API. Each function takes its command's flags as keywords, and the command line calls it.

Heavy libraries are imported only after the arguments have been validated.
"""

from collections.abc import Sequence
from typing import Any

from fewshot.config.loading import load_overrides, resolve_config, validate_setting_names
from fewshot.config.schema import DataConfig, EvaluateOptions, EvaluationConfig, SweepOptions, validate_config
from fewshot.errors import UserError
from fewshot.outputs import resolve_output
from fewshot.storage import Uri


def stage(
    inputs: Uri | Sequence[Uri] = (),
    *,
    out: Uri,
    benchmark: str | None = None,
    mirror: str | None = None,
    splits: Uri | None = None,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    label_names: Uri | None = None,
    encoding: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Write labelled files, or a benchmark, as a dataset of Arrow shards.

    Args:
        inputs: labelled files, or directories of them or of documents.
        out: the dataset's directory.
        benchmark: one of the papers' eight sets, such as "banking77", in place of `inputs`.
        mirror: a server with the layout of raw.githubusercontent.com, to fetch `benchmark` from.
        splits: a JSON file that lists each partition's train, valid and test classes.
        text_column: the column of texts. Several are joined.
        label_column: the column of labels.
        label_names: a file with a readable name for each label.
        encoding: of text files that are not UTF-8, UTF-16 or Windows-1252.
        seed: partitions the classes when there is no `splits`.

    Returns:
        The dataset's `uri`, its number of `rows`, its `classes` and the names of its `partitions`.
    """
    location = resolve_output(out)
    if benchmark and any((inputs, splits, text_column, label_column, label_names, encoding)):
        raise UserError("--benchmark brings its own files, columns and partitions. Give it only --out.")
    if benchmark:
        from fewshot.data.benchmarks import stage_benchmark

        dataset = stage_benchmark(benchmark, location, mirror=mirror)
    elif inputs:
        from fewshot.data import staging

        dataset = staging.stage_dataset(
            inputs,
            location,
            splits=splits,
            text_column=text_column,
            label_column=label_column,
            label_names=label_names,
            encoding=encoding,
            seed=seed,
        )
    else:
        raise UserError("There is nothing to stage. Give labelled files, or --benchmark NAME.")
    return {
        "uri": str(location),
        "rows": len(dataset),
        "classes": dataset.labels,
        "partitions": list(dataset.partitions),
    }


def train(*, config: Uri | None = None, dry_run: bool = False, **settings: Any) -> dict[str, Any]:
    """Meta-train a model on Ray, or resume the run in `out`.

    Args:
        config: a YAML file of settings. Keywords override it.
        dry_run: validate the settings against the data and the workers, and write nothing.
        **settings: any setting of `fewshot train --help`, such as `data`, `out`, `method` and `steps`.

    Returns:
        The content of the run's `result.json`, or with `dry_run` the resolved settings.
    """
    run_config = resolve_config(load_overrides(config, settings))
    location = None if dry_run else resolve_output(run_config.out)
    from fewshot.cluster.train import run_training

    return run_training(run_config, location)


def tune(
    *,
    space: Uri,
    trials: int | None = None,
    concurrent: int | None = None,
    time_budget: float | None = None,
    config: Uri | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Search settings with Ray Tune, or resume the sweep in `out`.

    Args:
        space: a YAML search space, as in `tune_spaces/`.
        trials: the maximum number of trials, the default one included.
        concurrent: the maximum number of trials at once.
        time_budget: minutes after which only the default trial continues.
        config: a YAML file of settings. Keywords override it.
        dry_run: validate the space, and write nothing.
        **settings: any setting of `train`. Each overrides the space.

    Returns:
        The best run's `result.json`, with its `uri`. With `dry_run`: `trials`, the `search` space and `first_trial`.
    """
    from fewshot.tuning.space import DIMENSION, SearchSpace

    options = validate_config(SweepOptions, {"trials": trials, "concurrent": concurrent, "time_budget": time_budget})
    search_space = SearchSpace.read(space, load_overrides(config, settings))
    location = None if dry_run else resolve_output(search_space.config.out)
    trial_count = search_space.count_trials(options.trials)
    from fewshot.cluster.tune import run_sweep

    result = run_sweep(search_space, location, options)
    if location:
        return result | {"uri": str(location / "best")}
    dimensions = {name: DIMENSION.serialize(dimension) for name, dimension in search_space.dimensions.items()}
    return {"trials": trial_count, "search": dimensions, "first_trial": result}


def evaluate(*, model: Uri, **settings: Any) -> dict[str, Any]:
    """Score a classifier on labelled rows, or a model or an encoder on episodes.

    Args:
        model: a classifier, a model, a checkpoint, a run or an encoder.
        **settings: any flag of `fewshot evaluate --help`, such as `data`, `ways`, `shots` and `transductive`.

    Returns:
        What `fewshot evaluate --json` prints: `accuracy`, with `classes`, `datasets` or, for episodes, `ci95`.
    """
    overrides = load_overrides(None, settings)
    validate_setting_names(
        overrides, DataConfig.model_fields | EvaluationConfig.model_fields | EvaluateOptions.model_fields
    )
    data, evaluation, options = (
        validate_config(DataConfig, overrides),
        validate_config(EvaluationConfig, overrides),
        validate_config(EvaluateOptions, overrides),
    )
    from fewshot.evaluation.command import evaluate_artifact

    return evaluate_artifact(model, data, evaluation, options)

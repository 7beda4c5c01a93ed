from pathlib import Path

import pytest

from fewshot.cluster.trials import SweepSearch
from fewshot.config.loading import resolve_config
from fewshot.errors import UserError
from fewshot.storage import parse_uri
from fewshot.training.state import TrainerState, ValidationResult
from fewshot.tuning import space as space_module
from fewshot.tuning.space import SearchSpace
from fewshot.tuning.sweep import Sweep, validate_search_space

SHIPPED_SPACES = sorted((Path(__file__).parents[2] / "tune_spaces").glob("*.yaml"))


@pytest.fixture
def read_space(tmp_path, tiny_bert):
    def read_space(text, **overrides):
        (tmp_path / "space.yaml").write_text(text)
        return SearchSpace.read(tmp_path / "space.yaml", {"encoder": tiny_bert} | overrides)

    return read_space


@pytest.fixture
def simulate_sweep(tmp_path, topics):
    """Drives the search as Tune does, without training, and returns each trial's settings. A second call resumes."""

    def simulate_sweep(space, trial_count, get_accuracy=lambda settings: 0.5):
        sweep = Sweep(parse_uri(tmp_path / "sweep"), space, topics, trial_count)
        search, trials = SweepSearch(sweep, space.config, 1), []
        while len(trials) < trial_count and (settings := search.suggest(str(len(trials)))) != search.FINISHED:
            validation = ValidationResult(step=1, accuracy=get_accuracy(settings))
            TrainerState(step=1, validations=[validation], end_reason="steps").write(
                sweep.get_trial_location(len(trials))
            )
            search.on_trial_complete(str(len(trials)))
            trials.append(settings)
        return trials

    return simulate_sweep


@pytest.mark.parametrize("file", SHIPPED_SPACES, ids=lambda file: file.name)
def test_shipped_space_is_valid(read_space, simulate_sweep, topics, file):
    space = read_space(file.read_text())
    validate_search_space(space, topics, 1)
    assert len(simulate_sweep(space, 4)) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("alpah: [0.5]", "Did you mean 'alpha'"),
        ("inner_lr: [0.5]", "selp does not use --inner-lr"),
        ("without: [label-distribution]\nbeta: [2, 4]", "--beta has no effect"),
        ("distance: euclidean\nscale: [2, 4]", "--scale has no effect"),
        ("alpha: {range: [0.5, 1.5]}", "--alpha 1.5 is not valid"),
        ("alpha: {range: [0.8, 0.5]}", "low < high"),
        ("prompt_length: {range: [1.5, 8]}", "two int values"),
        ("alpha: {uniform: [0, 1]}", "alpha must be {grid"),
        ("shots: [1, 5]", "same episodes"),
        ("max_length: [64, 999]", "162 tokens"),
        ("alpha: 0.5", "nothing to search"),
    ],
)
def test_invalid_space_is_rejected(read_space, topics, text, message):
    with pytest.raises(UserError, match=message):
        validate_search_space(read_space(text), topics, 1)


def test_grid_is_covered_once_and_the_default_is_not_repeated(read_space, simulate_sweep):
    space = read_space("alpha: {grid: [0.5, 0.7]}\nwithout: [[], [center-loss]]")
    trials = simulate_sweep(space, space.count_trials(None))
    assert trials[0] == {"alpha": 0.5, "without": []}
    points = sorted((trial["alpha"], len(trial["without"])) for trial in trials)
    assert points == [(0.5, 0), (0.5, 1), (0.7, 0), (0.7, 1)]


def test_choices_are_exhausted_without_duplicates(read_space, simulate_sweep):
    trials = simulate_sweep(read_space("prompt_length: {choice: [2, 4, 8]}"), 12)
    assert sorted(trial["prompt_length"] for trial in trials) == [2, 4, 8]


@pytest.mark.parametrize("stored_count", [0, 20])
def test_optuna_converges_to_the_best_value_of_a_range(read_space, simulate_sweep, stored_count):
    def get_accuracy(settings):
        return 1 - abs(settings["alpha"] - 0.9)

    space = read_space("alpha: {range: [0, 1]}\nlr: {range: [1e-6, 1e-3], log: true}\nprompts: {range: [1, 9]}")
    stored_trials = simulate_sweep(space, stored_count, get_accuracy)
    trials = simulate_sweep(space, 40, get_accuracy)
    assert trials[:stored_count] == stored_trials
    assert sum(abs(trial["alpha"] - 0.9) < 0.15 for trial in trials[20:]) > 10
    assert all(1e-6 <= trial["lr"] <= 1e-3 and isinstance(trial["prompts"], int) for trial in trials)


@pytest.mark.parametrize(
    ("settings", "resolution_count"),
    [({"lr": "2e-5", "beta": 2}, 0), ({"recipe": "paper"}, 1), ({"method": "pgca"}, 1)],
)
def test_derived_config_equals_the_resolved_one(read_space, tiny_bert, monkeypatch, settings, resolution_count):
    space, calls = read_space("steps: 7\nlr: [1.0e-3]"), []
    monkeypatch.setattr(space_module, "resolve_config", lambda values: calls.append(values) or resolve_config(values))
    assert space.derive_config(settings) == resolve_config({"encoder": tiny_bert, "steps": 7} | settings)
    assert len(calls) == resolution_count


def test_flag_overrides_a_searched_setting(read_space):
    space = read_space("alpha: [0.4, 0.6]\nbeta: [2, 4]", alpha="0.3")
    assert (list(space.dimensions), space.config.model.alpha) == (["beta"], 0.3)


def test_list_settings_are_fixed_values(read_space):
    space = read_space("unlabelled: [a.txt, b.txt]\ntext_column: [subject, body]\nbeta: [2, 4]\n")
    assert (space.config.unlabelled, space.config.text_column) == (("a.txt", "b.txt"), ("subject", "body"))
    assert list(space.dimensions) == ["beta"]

import pytest

from fewshot.config.loading import resolve_config
from fewshot.errors import UserError
from fewshot.methods.registry import BUILTIN_METHODS, get_method_spec
from fewshot.training.planning import adjust_config


@pytest.mark.parametrize("recipe", ["fast", "accurate", "paper"])
@pytest.mark.parametrize("method", BUILTIN_METHODS)
def test_recipe_enables_every_part_and_round_trips(method, recipe):
    config = resolve_config({"method": method, "recipe": recipe})
    assert type(config.model) is get_method_spec(method).config_class
    assert config.model.without == ()
    assert resolve_config(config.to_flat_dict()).replace(explicit_keys=config.explicit_keys) == config


def test_paper_recipe_depends_on_shots():
    steps = [
        resolve_config({"method": "pgca", "recipe": "paper", "shots": shots}).episodes_per_step for shots in (1, "5")
    ]
    assert steps == [4, 2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"alpah": 0.5}, "Did you mean 'alpha'"),
        ({"alpha": 1.5}, "--alpha 1.5 is not valid"),
        ({"lr": "nan"}, "--lr 'nan' is not valid"),
        ({"method": "pgca", "alpha": 0.5}, "pgca does not use --alpha"),
        ({"method": "slep"}, "Did you mean 'selp'"),
        ({"without": ["gcn"]}, "no part 'gcn'"),
        ({"method": "pgca", "template": "{text}"}, r"\[MASK\] once each"),
        ({"center_weight": "much"}, "number.* or .*learnt"),
        ({"gpu_share": 0.5, "workers": 2}, "needs --workers 1"),
    ],
)
def test_invalid_setting_is_named_in_the_error(overrides, message):
    with pytest.raises(UserError, match=message):
        resolve_config(overrides)


def test_recipe_defaults_are_adjusted_and_explicit_overrides_are_not(topics):
    config = adjust_config(resolve_config({"split": 1}), topics, worker_count=8)
    assert (config.split, config.train_ways, config.episodes_per_step) == ("01", 8, 8)
    assert adjust_config(resolve_config({"method": "pgca"}), topics, 1).train_ways == 7
    with pytest.raises(UserError, match="--train-ways"):
        adjust_config(resolve_config({"train_ways": 9}), topics, 1)
    with pytest.raises(UserError, match="Raise it to 8"):
        adjust_config(resolve_config({"episodes_per_step": 2}), topics, 8)

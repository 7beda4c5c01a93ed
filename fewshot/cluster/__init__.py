"""Ray Train, Tune and Data around the trainer and the classifier. No other package imports Ray."""

from fewshot.cluster.environment import set_environment_defaults

set_environment_defaults()  # Ray reads several of these variables at import time

"""Entry points for `ray job submit`: `python -m jobs.train` is `fewshot train`, with nothing installed."""

"""Detects a cluster, and sets the environment variables that Ray runs under. This module does not import Ray."""

import os
import sys

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

RAY_DEFAULTS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # the controller accepts one report per interval; the default is 2 s
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "1",  # lists runs in the dashboard's Train API
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise workers under `uv run` build a separate environment
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "GOMP_SPINCOUNT": "20000",  # with the default, PyTorch's threads spin-wait for each other on a busy machine
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial that ends before its first validation reports no metric
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}

LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, it makes 127.0.0.1 the node's address on any system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_PROMETHEUS_HOST": "DISABLED",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
}

SINGLE_MACHINE = {
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any other busy process starves the training
    "RAY_worker_maximum_startup_concurrency": "16",
    "RAY_enable_worker_prestart": "0",  # prestarted workers lack the job's runtime env, so they are never used
    "RAY_prestart_worker_first_driver": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",  # it costs a process, and a local Ray has no dashboard
}


def is_ray_job() -> bool:
    """Return whether `ray job submit` started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def has_cluster() -> bool:
    return is_ray_job() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def set_environment_defaults() -> None:
    """Set each variable that the user has not set."""
    # A cluster's workers have no RAY_ADDRESS, and a local Ray's workers inherit the driver's variables.
    is_local_driver = not has_cluster() and "RAY_RAYLET_PID" not in os.environ
    for name, value in (RAY_DEFAULTS | LOOPBACK_ONLY | SINGLE_MACHINE if is_local_driver else RAY_DEFAULTS).items():
        os.environ.setdefault(name, value)

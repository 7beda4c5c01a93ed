"""cluster.yaml, its stack and the runtime env, against Ray's, botocore's and CloudFormation's own definitions."""

import re
import tomllib

import botocore.session
import cfnlint.api
import pytest
import yaml
from botocore.validate import ParamValidator
from packaging.requirements import Requirement
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv

from tests.cluster.servers import ROOT

CLUSTER, STACK, RUNTIME_ENV = (
    yaml.safe_load((ROOT / name).read_text())
    for name in ("cluster.yaml", "cluster_stack.yaml", "jobs/runtime_env.yaml")
)
PINS = (ROOT / "constraints.txt").read_text().splitlines()


def test_cluster_config_is_valid_and_inherits_no_unsafe_default():
    config = prepare_config(CLUSTER)
    validate_config(config)
    text = yaml.safe_dump(config)
    assert "0.0.0.0" not in text and "ray-wheels" not in text
    assert set(config["provider"]) == {"type", "region", "availability_zone", "cache_stopped_nodes"}
    assert config["provider"]["cache_stopped_nodes"] is False
    assert "ray==" + re.search(r":([\d.]+)-", config["docker"]["image"])[1] in PINS
    assert config["available_node_types"]["gpu"]["min_workers"] == 0


@pytest.mark.parametrize("node_type", ["head", "gpu"])
def test_each_node_is_a_valid_request_with_our_group_and_role(node_type):
    node = CLUSTER["available_node_types"][node_type]["node_config"]
    shape = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    assert ParamValidator().validate(node | {"MinCount": 1, "MaxCount": 1}, shape).generate_report() == ""
    assert node["InstanceType"] in shape.members["InstanceType"].enum
    profiles = [resource["Properties"].get("InstanceProfileName") for resource in STACK["Resources"].values()]
    assert node["IamInstanceProfile"]["Name"] in profiles
    assert node["SecurityGroupIds"] and node["ImageId"]


def test_stack_is_valid_and_ssh_requires_a_narrow_range():
    assert [str(issue) for issue in cfnlint.api.lint((ROOT / "cluster_stack.yaml").read_text())] == []
    ssh = STACK["Parameters"]["SshRange"]
    assert "Default" not in ssh
    assert [bool(re.match(ssh["AllowedPattern"], cidr)) for cidr in ("203.0.113.7/32", "0.0.0.0/0")] == [True, False]


def test_head_role_allows_every_autoscaler_call(monkeypatch):
    import boto3
    from botocore.client import BaseClient
    from moto import mock_aws

    monkeypatch.delenv("AWS_ENDPOINT_URL")  # moto answers inside this process
    with mock_aws():
        ec2 = boto3.Session().client("ec2", CLUSTER["provider"]["region"])
        boto3.Session().client("iam").create_instance_profile(InstanceProfileName="fewshot-worker")
        node = CLUSTER["available_node_types"]["gpu"]["node_config"] | {
            "ImageId": ec2.describe_images()["Images"][0]["ImageId"],
            "SecurityGroupIds": [ec2.describe_security_groups()["SecurityGroups"][0]["GroupId"]],
            "SubnetIds": [ec2.describe_subnets()["Subnets"][0]["SubnetId"]],
        }
        calls, call = set(), BaseClient._make_api_call
        monkeypatch.setattr(BaseClient, "_make_api_call", lambda *args: calls.add(f"ec2:{args[1]}") or call(*args))
        provider = AWSNodeProvider(CLUSTER["provider"], CLUSTER["cluster_name"])
        provider.create_node(node, {}, 1)
        (started,) = provider.non_terminated_nodes({})
        provider.set_node_tags(started, {"ray-node-status": "up-to-date"})
        provider.terminate_nodes([started])
    statements = STACK["Resources"]["HeadRole"]["Properties"]["Policies"][0]["PolicyDocument"]["Statement"]
    assert "ec2:RunInstances" in calls
    assert calls <= {action for statement in statements for action in statement["Action"]}


def test_runtime_env_holds_every_dependency_at_its_tested_version():
    assert RuntimeEnv(**RUNTIME_ENV).has_pip()
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = {Requirement(line).name.lower(): Requirement(line) for line in RUNTIME_ENV["pip"]}
    assert all(Requirement(line).extras <= listed[Requirement(line).name].extras for line in dependencies)
    assert all(str(requirement) in PINS for name, requirement in listed.items() if name != "ray")


def test_job_start_timeout_covers_the_runtime_env_install_and_the_image_has_no_cuda_toolkit():
    start_timeout = re.search(r"RAY_JOB_START_TIMEOUT_SECONDS=(\d+)", CLUSTER["head_start_ray_commands"][-1])[1]
    assert int(start_timeout) > RUNTIME_ENV["config"]["setup_timeout_seconds"]
    assert re.fullmatch(r"rayproject/ray:[\d.]+-py\d+", CLUSTER["docker"]["image"])
    assert "--gpus all" in CLUSTER["docker"]["worker_run_options"]

# A Ray cluster on AWS: a small CPU head, and spot GPU workers that start from zero. It has not been launched on AWS.
# Deploy cluster_stack.yaml first, and put its outputs in place of SECURITY_GROUP_ID and IMAGE_ID: docs/cluster.md.
# Every key is written out, because several of Ray's defaults are unsafe.
cluster_name: fewshot
max_workers: 8
upscaling_speed: 4.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false # a stopped node's disk is still billed

auth:
  ssh_user: ubuntu

docker:
  # PyTorch's wheel brings its own CUDA libraries, so one image without a toolkit serves both kinds of node.
  image: rayproject/ray:2.61.0-py314
  container_name: ray
  pull_before_run: true
  run_options: [--ulimit nofile=65536:65536]
  worker_run_options: [--gpus all] # an image without CUDA does not request the GPUs itself

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it coordinates, and never trains
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: fewshot-head}
      # Without an explicit group, Ray creates one that opens SSH to the world.
      SecurityGroupIds: [SECURITY_GROUP_ID]
      ImageId: IMAGE_ID
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: fewshot-worker}
      SecurityGroupIds: [SECURITY_GROUP_ID]
      ImageId: IMAGE_ID
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token # from `ray get-auth-token --generate`

initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # A job's start includes the install of jobs/runtime_env.yaml, and Ray's default would end it after 900 s.
  - >-
    RAY_AUTH_MODE=token RAY_JOB_START_TIMEOUT_SECONDS=2100
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379

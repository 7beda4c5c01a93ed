AWSTemplateFormatVersion: "2010-09-09"
Description: What cluster.yaml needs in an AWS account with a default VPC. It has not been deployed on AWS.

Parameters:
  SshRange:
    Type: String
    Description: The addresses that may reach SSH, such as 203.0.113.7/32.
    AllowedPattern: ^(\d{1,3}\.){3}\d{1,3}/([89]|[12]\d|3[0-2])$
    ConstraintDescription: must be an IPv4 range of /8 or narrower
  BucketName:
    Type: String
    Description: A new bucket for datasets, encoders and runs.
  Image:
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Description: Ubuntu with Docker and NVIDIA's driver. Its id is looked up once, and pinned in cluster.yaml.
    Default: /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: {Ref: BucketName}
      LifecycleConfiguration:
        Rules:
          - {Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}} # what dying spot nodes leave

  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SSH from one range, and everything between the nodes
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshRange}}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      IpProtocol: "-1"
      GroupId: {"Fn::GetAtt": [Group, GroupId]}
      SourceSecurityGroupId: {"Fn::GetAtt": [Group, GroupId]}

  UseBucket:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket]
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${BucketName}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${BucketName}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      ManagedPolicyArns: [{Ref: UseBucket}]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: fewshot-worker, Roles: [{Ref: WorkerRole}]}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      ManagedPolicyArns: [{Ref: UseBucket}]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      Policies:
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: Look
                Effect: Allow
                Action: [ec2:DescribeInstances, ec2:DescribeInstanceTypes, ec2:DescribeImages, ec2:DescribeSubnets]
                Resource: "*"
              - Sid: StartOnlyThisClustersNodes
                Effect: Allow
                Action: [ec2:RunInstances]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition: {StringEquals: {"aws:RequestTag/ray-cluster-name": fewshot}}
              - Sid: AndTheirParts
                Effect: Allow
                Action: [ec2:RunInstances]
                Resource:
                  - {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}::image/*"}
                  - {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${Group.GroupId}"}
                  - {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:subnet/*"}
                  - {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*"}
                  - {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*"}
                  - {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/*"}
                  - {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*"}
              - Sid: TagAsTheyStart
                Effect: Allow
                Action: [ec2:CreateTags]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Sid: TagAndEndOnlyThisClustersNodes
                Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": fewshot}}
              - Sid: GiveThemTheWorkerRole
                Effect: Allow
                Action: [iam:PassRole]
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: fewshot-head, Roles: [{Ref: HeadRole}]}

Outputs:
  SecurityGroupId: {Value: {"Fn::GetAtt": [Group, GroupId]}}
  ImageId: {Value: {Ref: Image}}

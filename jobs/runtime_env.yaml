# What a bare Ray image lacks. Each node installs it once:
#   ray job submit --runtime-env jobs/runtime_env.yaml --working-dir . -- python -m jobs.train ...
# Never put keys here: the dashboard shows this file. Nodes get credentials from their role or their own environment.
config:
  setup_timeout_seconds: 1800 # the head needs a higher RAY_JOB_START_TIMEOUT_SECONDS, as in cluster.yaml
pip:
  - boto3==1.45.16
  - charset-normalizer==3.5.3
  - filelock==4.8.0
  - huggingface_hub==2.10.0
  - matplotlib==3.11.2
  - numpy==2.6.0
  - onnx==1.24.0
  - onnxruntime==1.32.0
  - onnxscript==0.7.2
  - openpyxl==3.1.5
  - optuna==5.1.0
  - pandas==3.1.2
  - psutil==7.2.2
  - pyarrow==27.0.0
  - pydantic==2.14.4
  - PyYAML==6.0.5
  - safetensors==0.8.0
  - scikit-learn==1.10.0
  - scipy==1.18.1
  - tensorboard==2.22.0
  - tokenizers==0.23.3
  - torch==2.16.0
  - tqdm==4.70.2
  - transformers==5.27.1
  - ray[data,default,train,tune] # no version: the cluster's own Ray stays, and gains what these parts need

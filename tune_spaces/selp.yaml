# fewshot tune --space tune_spaces/selp.yaml --data URI --out URI
method: selp
prompt_length: {choice: [4, 8, 16]}
alpha: {range: [0.3, 0.8]}
beta: {range: [4, 16]}
lr: {range: [1.0e-5, 2.0e-4], log: true}
center_weight: {range: [0.01, 0.5], log: true}

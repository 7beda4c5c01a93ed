# fewshot tune --space tune_spaces/pgca.yaml --data URI --out URI
method: pgca
inner_lr: {range: [1.0e-3, 3.0e-2], log: true}
gcn_inner_lr: {range: [1.0e-2, 3.0], log: true}
inner_steps: {choice: [5, 20, 50]}
lr: {range: [5.0e-6, 1.0e-4], log: true}
template:
  choice:
    - "{text} [SEP] article about [MASK] ."
    - "{text} this is about [MASK] ."
    - "topic : [MASK] . {text}"

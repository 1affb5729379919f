defaults:
  - optimizer: sgd
  - _self_

seed: 0
degree: 5
lr: 0.05
epochs: 10

data:
  samples: 200
  noise: 0.1

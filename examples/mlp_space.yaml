# Fully connected networks for 8x8 digits. Each $name in the spec takes every value of its choice.
#   gramian search examples/mlp_space.yaml --max-parameters 50k
format: 1
choices:
  family: [chain, residual, dense]
  width: [32, 64, 128, 256]
  depth: {from: 1, to: 7, step: 2}
  activation: [relu, gelu]
spec: "${family}:64-${width}x${depth},activation=${activation}"

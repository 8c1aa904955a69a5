# A convolutional network with a choice of width, of depth, of first layer and of normalisation.
#   gramian search examples/block_space.yaml --max-macs 50M --output best.json
format: 1
choices:
  width: [16, 32, 64]
  blocks: {from: 1, to: 6}
  stem:
    small: {op: conv, channels: 32, kernel: 3, stride: 2, padding: 1}
    large: {op: conv, channels: 32, kernel: 5, stride: 2, padding: 2}
  norm:
    batch: [{op: batch_norm}]
    none: []
input: [3, 32, 32]
nodes:
  - $stem
  - {op: activation, name: relu}
  - repeat: $blocks
    nodes:
      - {op: conv, channels: $width, kernel: 3, padding: 1}
      - $norm
      - {op: activation, name: relu}
      - {id: branch, op: conv, channels: 32, kernel: 1}
      - {op: add, in: [entry, branch]}
      - {op: activation, name: relu}
  - {op: global_avg_pool}
  - {op: linear, channels: 10, bias: true}

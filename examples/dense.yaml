# Each layer reads all the layers before it.
format: 1
input: [64]
nodes:
  - {id: linear_1, op: linear, channels: 128, bias: true, w_std: 1.4142}
  - {id: relu_1, op: activation, name: relu}
  - {id: linear_2, op: linear, channels: 64, bias: true, w_std: 1.4142}
  - {id: relu_2, op: activation, name: relu}
  - {id: concat_1, op: concat, in: [relu_1, relu_2]}
  - {id: linear_3, op: linear, channels: 64, bias: true, w_std: 1.4142}
  - {id: relu_3, op: activation, name: relu}
  - {id: concat_2, op: concat, in: [relu_1, relu_2, relu_3]}
  - {id: linear_4, op: linear, channels: 64, bias: true, w_std: 1.4142}
  - {id: relu_4, op: activation, name: relu}
  - {id: concat_3, op: concat, in: [relu_1, relu_2, relu_3, relu_4]}
  - {id: linear_5, op: linear, channels: 64, bias: true, w_std: 1.4142}
  - {id: relu_5, op: activation, name: relu}
  - {id: output, op: linear, channels: 10, bias: true}

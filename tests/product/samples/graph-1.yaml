format: 1
input: [3, 8, 8]
nodes:
- id: c
  op: conv
  channels: 6
  b_std: 0.1
  kernel: [3, 1]
  padding: [1, 0]
  groups: 3
- {id: n, op: batch_norm}
- {id: a, op: activation, name: prelu, per_channel: true}
- {id: g, op: global_avg_pool}
- id: m
  op: multiply
  in: [a, g]
- {id: s, op: slice, start: 1, stop: 3}
- id: j
  op: concat
  in: [s, m, s]
- id: p
  op: pad
  sizes: [1, -2, 0, 1]
- {id: v, op: avg_pool, kernel: 2, ceil_mode: true}
- {id: x, op: max_pool, kernel: 3, stride: 1, padding: 1}
- {id: h, op: scale, factor: 0.5}
- id: u
  op: add
  in: [v, h, h]
- {id: l, op: layer_norm, affine: false}
- {id: d, op: adaptive_avg_pool, size: 2}
- {id: e, op: affine, bias: true}
- {id: f, op: flatten}
- {id: o, op: linear, channels: 4}
- {id: t, op: softmax}

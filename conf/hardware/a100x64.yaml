defaults: [auto, _self_]
device: cuda
processes: 8
accelerator: A100
nodes: 8

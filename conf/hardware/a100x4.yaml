defaults: [auto, _self_]
device: cuda
processes: 4
accelerator: A100

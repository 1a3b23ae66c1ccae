defaults: [auto, _self_]
device: cuda
processes: 8
accelerator: H100

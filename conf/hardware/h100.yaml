defaults: [auto, _self_]
device: cuda
processes: 1
accelerator: H100

defaults: [auto, _self_]
device: mps
processes: 1

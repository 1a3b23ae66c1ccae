defaults: [auto, _self_]
device: cpu
processes: 2

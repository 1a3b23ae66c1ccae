defaults: [auto, _self_]
device: cpu
processes: 4

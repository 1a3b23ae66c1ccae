_target_: mdlm.parallel.hardware.Hardware
device: auto  # cuda if there is one, else mps, else cpu
processes: auto  # on each node; auto: every GPU, or whatever torchrun or srun started
nodes: 1  # machines
mesh:
  _target_: mdlm.parallel.mesh.Mesh  # or mdlm.parallel.mesh.TorchCommsMesh
  replicate: 1  # copies of the model
  shard: -1  # devices that share one copy; -1: all that are left
  tensor: 1  # devices that share each layer's heads and neurons
  context: 1  # devices that share each sequence; auto: enough for one to fit
  pipeline: 1  # stages that the layers are dealt to
precision: auto  # fp32, or tf32, bf16 or float8 products over float32 weights; auto: bf16 where it is native
compile: auto  # true, false; auto: if the run is long enough to repay it
micro_batch_size: auto  # sequences of trainer.seq_len in one forward pass on one device; the rest is gradient accumulation
activation_checkpoint: auto  # none, full, ops, or n for every n-th layer; auto: only if a micro-batch would not fit
loss: auto  # chunked, cut; auto: cut only on a GPU with an exact cut-cross-entropy
attention: auto  # flex, sdpa: for block, causal and per-document attention
sdpa: auto  # its kernel: flash, flash4 (FlashAttention 4), cudnn, efficient, math; auto: torch chooses
cuda_graphs: auto  # true, false: replay each compiled layer; auto: on one GPU, if launching takes longer than running
defer_reduction: auto  # true, false: gather weights and reduce gradients once a step; auto: if memory allows
async_tensor: false  # overlap tensor parallelism's collectives with its products, on CUDA
float8:
  _target_: mdlm.parallel.float8.Float8
  skip: []  # projections that stay in bf16, such as ['layers.0.*', '*.down']; the head always does
  all_gather: false  # gather sharded weights in float8
  emulate: false  # float8's rounding on any device, without its speed
timeout: 600  # seconds that the other ranks wait for one that is stopped, hung or cut off
deterministic: false  # only deterministic kernels on CUDA
accelerator: null  # the GPU that a dry run plans for

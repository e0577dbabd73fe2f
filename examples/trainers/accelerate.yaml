compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
mixed_precision: fp8
fp8_config:
  backend: AO
  pad_inner_dim: true
  enable_fsdp_float8_all_gather: false
num_processes: 1

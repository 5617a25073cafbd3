# For `serve deploy`. Written by rigserve.
# The planner predicts a KV cache of 1,537,280 tokens for each replica.
proxy_location: Disabled
logging_config:
  enable_access_log: false
applications:
- name: rigserve
  route_prefix: /
  import_path: rigserve.app:build
  args:
    version: 1
    served_name: glm-5.2-exl3
    aliases: []
    model: /data/glm52-exl3
    model_paths: {}
    checkpoint:
      sizes:
        layers: 78
        hidden size: 6144
        experts: 256
        vocabulary: 154880
        EXL3 parts: 4
      name: glm-5.2-exl3
    wait_for_hosts: []
    layout:
      version: 1
      family: glm-5
      tp: 4
      dcp: 4
      stages:
      - gpu: rtx-pro-6000
        layers: 78
        link: NODE
        kv_cache: nvfp4
        kernels: portable
        all_reduce: nccl
      context: 524288
      max_seqs: 8
      max_batched_tokens: 2048
      mtp: 1
      draft_weights: int8
      pipespec: false
      context_drafts: false
      host_cache_tokens: 0
      disk_cache_bytes: 0
    rdma: false
    network_gbit_s: 10.0
    vllm_args: []
    replicas:
      min: 1
      max: 1
      upscale_delay_s: 120.0
      downscale_delay_s: 1800.0
    start_deadline_s: 7200.0
    connect_deadline_s: 120.0
    tune: true
    keep_weights: true
    drain_s: 900.0
    replan: false
    chosen:
    - context
    - kv_cache
    - mtp
    - dcp
    router:
      host: 127.0.0.1
      port: 8000
      allow_no_keys: false
      separate_caches: false
      max_queued: 256
      queue_timeout_s: 1800.0
      restart_wait_s: 2700.0
      heartbeat_s: 10.0
      allow_origin: []
    more_models: []

# For `serve deploy`. Written by rigserve.
# The planner predicts a KV cache of 562,176 tokens for each replica.
proxy_location: Disabled
logging_config:
  enable_access_log: false
applications:
- name: rigserve
  route_prefix: /
  import_path: rigserve.app:build
  args:
    version: 1
    served_name: glm-5.3
    aliases: []
    model: /data/glm53-hybrid
    model_paths: {}
    checkpoint:
      sizes:
        layers: 78
        hidden size: 6144
        experts: 256
        vocabulary: 154880
        EXL3 parts: 0
      name: glm-5.3
    wait_for_hosts: []
    layout:
      version: 1
      family: glm-5
      tp: 2
      dcp: 1
      stages:
      - gpu: cmp-170hx
        layers: 22
        link: PIX
        kv_cache: int8
        kernels: portable
        all_reduce: custom
      - gpu: cmp-170hx
        layers: 20
        link: PIX
        kv_cache: int8
        kernels: portable
        all_reduce: custom
      - gpu: cmp-170hx
        layers: 20
        link: PIX
        kv_cache: int8
        kernels: portable
        all_reduce: custom
      - gpu: cmp-170hx
        layers: 16
        link: PIX
        kv_cache: int8
        kernels: portable
        all_reduce: custom
      context: 524288
      max_seqs: 8
      max_batched_tokens: 2048
      mtp: 2
      draft_weights: int8
      pipespec: true
      context_drafts: true
      host_cache_tokens: 0
      disk_cache_bytes: 0
    rdma: false
    network_gbit_s: 10.0
    vllm_args: []
    replicas:
      min: 1
      max: 8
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
    - tp
    - layers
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

# For `ray up`. Written by rigserve.
cluster_name: rigserve-192-0-2-10
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: []
auth:
  ssh_user: rig
  ssh_private_key: ~/.ssh/rigserve
auth_mode: token
min_workers: 0
max_workers: 0
file_mounts:
  ~/.rigserve/incoming: ray_configs/cmp4-flash/hosts
setup_commands:
- sh ~/.rigserve/incoming/install.sh rigserve-0.1.0-py3-none-any.whl 3.11
head_start_ray_commands:
- ray stop
- ': in place of ray start; ~/.rigserve/current/bin/rigserve node start --rig ~/.rigserve/incoming/rig.yaml --head --autoscaling-config ~/ray_bootstrap_config.yaml'
worker_start_ray_commands:
- ray stop
- ~/.rigserve/current/bin/rigserve node start --rig ~/.rigserve/incoming/rig.yaml --address $RAY_HEAD_IP:6379

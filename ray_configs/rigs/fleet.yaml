# Three hosts like the one in cmp8.yaml. Each holds one replica.
hosts:
  - &host
    name: cmp-1
    address: 192.0.2.10
    gpu: cmp-170hx
    topology: two-switches.topo.txt
    pcie: gen2x16
    p2p: true
    power_cap_w: 160
    memory_utilization: 0.97
    model_path: /data/glm53-hybrid
  - {<<: *host, name: cmp-2, address: 192.0.2.11}
  - {<<: *host, name: cmp-3, address: 192.0.2.12}

# Eight CMP 170HX on the stock driver, which allows no peer-to-peer transfers.
hosts:
  - name: cmp
    address: 192.0.2.10
    gpu: cmp-170hx
    topology: two-switches.topo.txt
    pcie: gen2x16
    p2p: false
    power_cap_w: 160
    memory_utilization: 0.97
    model_path: /data/glm53-hybrid

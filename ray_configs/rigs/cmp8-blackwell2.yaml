# Two RTX PRO 6000 and eight CMP 170HX on two hosts, after darkmaniac7/glm53-cmp170hx-blackwell-recipe.
# That recipe does not publish its PCIe trees, so both matrices are assumed.
hosts:
  - name: bw
    address: 192.0.2.11
    gpu: rtx-pro-6000
    topology: |2
            GPU0  GPU1
      GPU0  X     PIX
      GPU1  PIX   X
    pcie: gen5x16
    p2p: true
    power_cap_w: 400
    memory_utilization: 0.95
    model_path: /data/glm53-hybrid
  - name: cmp
    address: 192.0.2.10
    gpu: cmp-170hx
    topology: two-switches.topo.txt
    pcie: gen2x16
    p2p: true
    power_cap_w: 250
    memory_utilization: 0.97
    model_path: /data/glm53-hybrid
network: {gbit_s: 100, rdma: true}

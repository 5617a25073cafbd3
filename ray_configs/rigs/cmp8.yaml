# Eight CMP 170HX, as cebeuq/glm53-cmp170hx-recipe describes them: two sockets, each with a switch and four cards.
# The matrix is written from that description. For your own host, use `rigserve probe`.
# The recipe's engine held 569,792 tokens of KV cache on this rig. Ours is predicted to hold about 1.3% fewer.
hosts:
  - name: cmp
    address: 192.0.2.10
    gpu: cmp-170hx
    topology: two-switches.topo.txt
    pcie: gen2x16
    p2p: true
    power_cap_w: 160
    memory_utilization: 0.97
    model_path: /data/glm53-hybrid

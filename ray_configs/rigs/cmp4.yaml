# Four CMP 170HX, with the links and the power cap of Morrowmake/glm53-flash-cmp170hx-recipe.
# Peer-to-peer copies are off, as they are with the stock driver. For your own host, use `rigserve probe`.
hosts:
  - name: cmp
    address: 192.0.2.10
    gpu: cmp-170hx
    count: 4
    pcie: gen2x16
    p2p: false
    power_cap_w: 180
    memory_utilization: 0.95
    model_path: /data/glm53-flash

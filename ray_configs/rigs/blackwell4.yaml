# Four RTX PRO 6000 in one host, for GLM-5.2 with EXL3 experts. The published run does not give its topology, so this
# assumes one socket and no switch. For your own host, use `rigserve probe`.
hosts:
  - name: bw
    address: 192.0.2.20
    gpu: rtx-pro-6000
    topology: |2
            GPU0  GPU1  GPU2  GPU3
      GPU0  X     NODE  NODE  NODE
      GPU1  NODE  X     NODE  NODE
      GPU2  NODE  NODE  X     NODE
      GPU3  NODE  NODE  NODE  X
    pcie: gen5x16
    p2p: true
    memory_utilization: 0.95
    model_path: /data/glm52-exl3

version: 1
keys:
  - name: agents
    key: sample-7f3a9c1e5b2d4086
    priority: 1
    max_running: 6
  - name: web-ui
    key: "0012345678901234"
    priority: -1
    max_queued: 16
    tokens_per_minute: 200000

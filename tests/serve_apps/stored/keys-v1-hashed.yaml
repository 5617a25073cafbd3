version: 1
keys:
  - {name: agents, sha256: 7611d89480873bad6c3c3196026bcd569bef40934106b6903a1943d3a2f69a37, priority: 1}
  - {name: prometheus, sha256: 9c9d5dd9ba9ad2efb680b6d445b40a8a7dd686c10680b5c6730303204ed84fc0, role: monitor}

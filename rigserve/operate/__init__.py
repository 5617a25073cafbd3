"""This package holds the operator's tools: the doctor, the status, the logs, usage, and the systemd units' supervisor.

`remote` runs them from the machine that has the deploy folder, and `watch` follows a start.

It may import `serve_apps`, `cluster`, `placement` and the other layers below it, but not `cli` or `configs`.
"""

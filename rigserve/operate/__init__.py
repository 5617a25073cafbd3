"""This package holds the operator's tools: the doctor, the status, the logs, usage, and the systemd units' supervisor.

It may import `serve_apps`, `cluster`, `placement` and the other layers below it, but not `cli` or `configs`.
"""

"""This package writes the files that `ray up` and `serve deploy` take, and checks a Serve config offline.

It also edits key files, and writes the settings of client programs.

It may import `models`, `serve_apps`, `placement` and the other layers below it, but not `cli` or `operate`.
"""

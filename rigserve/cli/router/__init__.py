"""This package holds the router's flags, and the commands with which an owner runs it for a team.

It may import whatever `cli` may.
"""

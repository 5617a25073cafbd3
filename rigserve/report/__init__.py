"""This package presents the planner's Proposal as text, as JSON and as an SVG picture.

It may import `placement` and the other packages below it, but not the commands.
"""

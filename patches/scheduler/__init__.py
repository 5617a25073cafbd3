"""The scheduler, and its policies as plain functions. docs/scheduling.md explains each."""

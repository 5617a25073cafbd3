"""The files that `ray up` and `serve deploy` take: writing them, and checking them offline."""

"""This package is `rigserve init`, which goes from bare hosts to the files for `ray up` and `serve deploy`.

`inspection` looks at a host, and `requirements` says what it lacks. `weights` finds the model's source, and
`deploy_folder` writes the files without losing the owner's edits.

It may import `configs`, `checkpoint`, `placement` and the other layers below it, but not `cli`.
"""

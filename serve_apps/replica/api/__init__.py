"""This package fits vLLM's HTTP app to the router.

`asgi` calls the app without a socket. `traits` and `efforts` find out what the model's template can take. `refusals`
and `handlers` word the app's errors, and `private_logs` keeps prompts out of its log.

It may import `meter` and `protocol`.
"""

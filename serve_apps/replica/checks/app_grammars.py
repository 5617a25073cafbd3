"""Keeps vLLM's HTTP app from parsing a client's grammar, since xgrammar's parser can crash or hang its process.

The app parses structural tags while it validates a body, and a response format before it joins that with tools. Each
grammar reaches the sandbox afterwards, so a bad one is still refused.
"""

import json

from vllm.sampling_params import SamplingParams, check_json_nesting
from vllm.v1.structured_output import backend_xgrammar


def require_supported_keywords(sampling_params: SamplingParams) -> None:
    """Raise `ValueError` for a JSON schema that needs another backend. The tool parser acts on that."""
    if schema := sampling_params.structured_outputs.json:
        check_json_nesting(schema)
        if backend_xgrammar.has_xgrammar_unsupported_json_features(
            json.loads(schema) if isinstance(schema, str) else schema
        ):
            raise ValueError("xgrammar does not support this schema")


def leave_grammars_unparsed() -> None:
    """Replace vLLM's function in this process. Its callers look it up at each call, and no subclass reaches them."""
    backend_xgrammar.validate_xgrammar_grammar = require_supported_keywords

"""rigserve: very large mixture-of-experts models on PCIe and Ethernet rigs.

The public surface is the `rigserve` command, the HTTP API, and the names in `__all__`. Every submodule, and every
other package of this distribution, may change between releases.
"""

from importlib.metadata import version

__version__ = version("rigserve")
__all__ = ["__version__"]

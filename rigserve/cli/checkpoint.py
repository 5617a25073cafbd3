"""`rigserve checkpoint`."""

from pathlib import Path
from typing import Annotated

import typer

from rigserve.cli.extras import require_serve_extra

app = typer.Typer(no_args_is_help=True, help="Work with checkpoints.", rich_markup_mode=None)


@app.command()
def sample(
    folder: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
    layers: Annotated[int, typer.Option(min=1, max=128, help="Not counting the MTP layer.")] = 8,
    real_attention: Annotated[
        bool, typer.Option("--real-attention", help="GLM-5's heads and top-k, which vLLM's own kernels need.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = 0,
) -> None:
    """Write a small random GLM with an MTP layer and a tokenizer."""
    require_serve_extra()
    from rigserve.checkpoint.sample import write_sample

    write_sample(folder, layers, real_attention, seed)
    print(f"Wrote {folder}")

"""ritorno run-batch."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from ritorno.cli.engine_options import loads_model
from ritorno.cli.serve import ModelNames
from ritorno.core.config import EngineConfig


@loads_model()
def run_batch(
    config: EngineConfig,
    input_file: Annotated[Path, Option("--input-file", "-i", help="Requests, as JSON Lines.")],
    output_file: Annotated[
        Path, Option("--output-file", "-o", help="Results. If it exists, the run resumes.")
    ],
    served_model_name: ModelNames = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format, with no server."""
    from ritorno.server import batch
    from ritorno.server.startup import load_served_model

    counts = batch.run_batch(
        input_file, output_file, lambda: load_served_model(config, served_model_name or [])
    )
    summary = "{answered:,} answered, {failed:,} failed, {kept:,} kept from before"
    print(summary.format_map(counts), file=sys.stderr)

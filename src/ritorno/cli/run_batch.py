"""ritorno run-batch."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from ritorno.cli.engine_options import loads_model
from ritorno.cli.serve import Engines, ModelNames, ModelsOfConfig, RayAddress, named_configs
from ritorno.core.config import EngineConfig
from ritorno.core.errors import RitornoError


@loads_model()
def run_batch(
    config: EngineConfig,
    input_file: Annotated[
        Path, Option("--input-file", "-i", help="Requests, as JSON Lines or a JSON array.")
    ],
    output_file: Annotated[
        Path, Option("--output-file", "-o", help="Results. If it exists, the run resumes.")
    ],
    served_model_name: ModelNames = None,
    data_parallel_size: Engines = 1,
    ray_address: RayAddress = None,
    models_of_config: ModelsOfConfig = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format, with no server."""
    from ritorno.batch import run
    from ritorno.cluster.batches import cluster_answerer

    names, is_cluster = served_model_name or [], bool(data_parallel_size > 1 or ray_address)
    models = named_configs(config, names, models_of_config, is_cluster)
    if is_cluster:
        answerer = cluster_answerer(config, names, data_parallel_size, ray_address)
    else:
        answerer = run.local_answerer(models)
    tally = run.run_batch(input_file, output_file, config.seed, answerer)
    print(
        f"{tally.answered:,} answered, {tally.failed:,} failed, {tally.kept:,} kept from before",
        file=sys.stderr,
    )
    if not tally.has_answer:
        raise RitornoError(f"no request succeeded: {tally.first_error or 'the input has none'}")

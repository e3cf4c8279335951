"""Times OpenVINO GenAI for versus_peers.py, in an environment of its own.

Each line of input is a batch's size, its input length and its output length. Each line of output is
the seconds until every request had a token, and the seconds after that.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai


def main() -> None:
    folder, threads = sys.argv[1:]
    vocab_size = json.loads((Path(folder) / "config.json").read_text())["vocab_size"]
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 2, 512
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    rng = np.random.default_rng()
    for line in sys.stdin:
        count, input_len, output_len = map(int, line.split())
        config = genai.GenerationConfig(max_new_tokens=output_len, ignore_eos=True)
        prompts = [
            openvino.Tensor(rng.integers(vocab_size, size=(1, input_len))) for _ in range(count)
        ]
        started, prefilled = time.perf_counter(), None
        handles = [pipeline.add_request(at, prompt, config) for at, prompt in enumerate(prompts)]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            if not prefilled and all(handle.can_read() for handle in handles):
                prefilled = time.perf_counter()
        ended = time.perf_counter()
        if {len(handle.read_all()[0].generated_ids) for handle in handles} != {output_len}:
            raise SystemExit("OpenVINO generated another number of tokens")
        print(prefilled - started, ended - prefilled, flush=True)


if __name__ == "__main__":
    main()

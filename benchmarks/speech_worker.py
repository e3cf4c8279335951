"""Runs faster-whisper for speech.py, in an environment of its own."""

import json
import sys
import time

from faster_whisper import BatchedInferencePipeline, WhisperModel


def main() -> None:
    folder, precision, threads = sys.argv[1:]
    model = WhisperModel(folder, "cpu", compute_type=precision, cpu_threads=int(threads))
    batched = BatchedInferencePipeline(model)
    for line in sys.stdin:
        file, settings = json.loads(line)
        started = time.perf_counter()
        transcribe = batched.transcribe if "batch_size" in settings else model.transcribe
        segments, _ = transcribe(file, language="en", beam_size=1, **settings)
        text = "".join(segment.text for segment in segments)
        print(json.dumps([time.perf_counter() - started, text]), flush=True)


if __name__ == "__main__":
    main()

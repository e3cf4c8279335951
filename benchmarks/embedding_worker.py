"""Times one peer's embeddings for embeddings.py, in an environment of its own.

Its arguments are the peer, its model's file, the tokenizer's file, the threads, the precision and
the batch size. Each line of input is a list of texts and whether they go one at a time. Each line
of output is the seconds from the texts to their normalized vectors, and the first text's vector.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
from tokenizers import Tokenizer

Inputs = dict[str, np.ndarray]
Encoder = Callable[[list[Inputs]], list[np.ndarray]]


def onnx_runtime(file: str, threads: int, precision: str) -> Encoder:
    import onnxruntime
    from onnxruntime.transformers import optimizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        if precision == "fused":  # Its own optimizer, which fuses attention.
            fused = optimizer.optimize_model(file, opt_level=0)
            fused.save_model_to_file(file := f"{folder}/fused.onnx")
        session = onnxruntime.InferenceSession(file, options)
    return lambda batches: [session.run(None, batch)[0] for batch in batches]


def openvino(file: str, threads: int, precision: str) -> Encoder:
    import openvino

    precision, _, streams = precision.partition("x")
    properties = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    model = openvino.compile_model(file, "CPU", properties | {"NUM_STREAMS": streams or "1"})
    request, queue = model.create_infer_request(), openvino.AsyncInferQueue(model)

    def encode(batches: list[Inputs]) -> list[np.ndarray]:
        if not streams:
            return [request.infer(batch, share_inputs=True)[0] for batch in batches]
        states: dict[int, np.ndarray] = {}
        queue.set_callback(
            lambda done, at: states.update({at: done.get_output_tensor(0).data.copy()})
        )
        for at, batch in enumerate(batches):
            queue.start_async(batch, at)
        queue.wait_all()
        return [states[at] for at in range(len(batches))]

    return encode


def padded_embedder(encode: Encoder, tokenizer: Tokenizer, batch_size: int) -> Callable:
    def embed(texts: list[str]) -> np.ndarray:
        if len(texts) == 1:  # One query needs no sorting, padding or threads of the tokenizer.
            tokens = np.array([tokenizer.encode(texts[0]).ids])
            ones, zeros = np.ones_like(tokens), np.zeros_like(tokens)
            batch = {"input_ids": tokens, "attention_mask": ones, "token_type_ids": zeros}
            return encode([batch])[0].sum(axis=1)
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, batches = np.argsort([*map(len, ids)]), []
        for start in range(0, len(ids), batch_size):
            rows = [ids[at] for at in order[start : start + batch_size]]
            tokens = np.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
            mask = (tokens > 0).astype(np.int64)
            batches.append(
                {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
            )
        pairs = zip(batches, encode(batches), strict=True)
        sums = [np.einsum("bt,btd->bd", one["attention_mask"].astype("f"), s) for one, s in pairs]
        return np.concatenate(sums)[np.argsort(order)]

    return embed


def llama_cpp(file: str, threads: int, batch_tokens: int) -> Callable:
    from llama_cpp import Llama

    sizes = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), batch_tokens)
    counts = {"n_threads": threads, "n_threads_batch": threads}
    model = Llama(file, embedding=True, flash_attn=True, verbose=False, **sizes, **counts)

    def embed(texts: list[str]) -> np.ndarray:
        order = np.argsort([*map(len, texts)])
        return np.array(model.embed([texts[at] for at in order]))[np.argsort(order)]

    return embed


def main() -> None:
    peer, file, tokenizer_file, threads, precision, batch_size = sys.argv[1:]
    if peer == "llama.cpp":
        embed = llama_cpp(file, int(threads), int(batch_size))
    else:
        tokenizer = Tokenizer.from_file(tokenizer_file)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        encode = (openvino if peer == "OpenVINO" else onnx_runtime)(file, int(threads), precision)
        embed = padded_embedder(encode, tokenizer, int(batch_size))

    def normalized(texts: list[str]) -> np.ndarray:
        vectors = embed(texts)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    for line in sys.stdin:
        texts, one_by_one = json.loads(line)
        started = time.perf_counter()
        results = [normalized([text]) for text in texts] if one_by_one else [normalized(texts)]
        print(json.dumps([time.perf_counter() - started, results[0][0].tolist()]), flush=True)


if __name__ == "__main__":
    main()

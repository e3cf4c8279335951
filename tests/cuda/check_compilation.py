"""Compiles the kernels ahead of time at real models' shapes in bfloat16. A kernel fails if it does
not compile, exceeds shared memory, spills registers, or has a product without tensor cores.

It needs no GPU, but it does need Triton's compiler, which a process that interprets has not. So it
is a program of its own: `make check-kernels`.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "0"
sys.path.append(str(Path(__file__).parents[2]))

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ritorno.checkpoint.tensors import Coding
from ritorno.devices.cuda import flashinfer_attention, kernels
from ritorno.devices.cuda.calls import KernelCall
from ritorno.devices.cuda.kernels import upkeep
from ritorno.devices.cuda.kernels.shared import STEP_ARGUMENTS
from ritorno.devices.cuda.kernels.upkeep import OPTIONS
from ritorno.devices.cuda.lowering import LOWERINGS, ranks
from ritorno.ir.buffers import Buffer, DType, Groups, WeightFormat
from ritorno.ir.coded import FORMS
from ritorno.ir.ops.paged_attention import PagedAttention
from ritorno.ir.ops.segment_attention import SegmentAttention
from tests.cuda.shapes import GPUS, SHAPES, calls_of, recorders_of

# FlashInfer's own kernels are not compiled here, only those that lay a step out for them.
flashinfer_attention._is_installed = lambda: True
flashinfer_attention._function = lambda module, name: None

TYPES = {
    DType.FLOAT32: "*fp32",
    DType.FLOAT16: "*fp16",
    DType.BFLOAT16: "*bf16",
    DType.FLOAT8: "*fp8e4nv",
    DType.INT32: "*i32",
    DType.BYTE: "*u8",
    DType.INT8: "*i8",
}
JOBS = [
    *((name, None, True) for name in SHAPES),
    ("Mistral-7B", "fp8", True),
    ("ERNIE-4.5-21B-A3B", "fp8", True),
    ("Qwen3-30B-A3B", Coding(WeightFormat.UINT4, Groups(128)), True),
    ("Mistral-7B", Coding.of(WeightFormat.Q6_K), True),
    ("Granite-4.0-H-Tiny", None, False),
    ("Mistral-7B", None, False),
    ("Mistral-7B", None, True, 8),  # With adapters.
    ("Mistral-7B", "fp8", True, 0, [PagedAttention]),
    ("Qwen2.5-VL-3B", None, True, 0, [PagedAttention, SegmentAttention]),
]
_OTHER_CODINGS = [("Mistral-7B", Coding.of(one), True) for one in FORMS if one.group]
_UPKEEP = [
    (upkeep.checksum, {"sums": "*i64", "words": "*i32"}, {"WIDTH": 32768, "BLOCK": 4096}, OPTIONS),
    (upkeep.spread_writes, {"upload": "*i32"}, {"BLOCK": 1024}, OPTIONS),
    (upkeep.end_of_launch, {"flag": "*i32"}, {}, OPTIONS),
]
_SHAPING = ("BLOCK_", "CHUNK", "FORM", "GATED", "KEY_SIZE", "SIZE", "STATE", "WINDOW")
_SINE_STACK_BYTES = 32  # CUDA's sine and cosine reduce a large angle in an array.


def source_of(call):
    """Return the kernel, its arguments' types, its constants and the compiler's options."""
    types, constants, options = {}, {}, dict(call.arguments)
    for parameter in call.kernel.params:
        value = options.pop(name := parameter.name)
        if isinstance(value, Buffer):
            types[name] = TYPES[value.dtype] + "?" * (value.start_bytes % 16 > 0)  # Not aligned.
        elif parameter.is_constexpr or value is None:
            constants[name] = value
        else:
            assert name in STEP_ARGUMENTS, f"{name} would be specialised on its value"
            types[name] = "i32"
    return call.kernel, types, constants, options


def kind_of(source):
    """Variants of one kind differ in their strides and counts, but hardly in their code."""
    kernel, types, constants, options = source
    shape = {name: value for name, value in constants.items() if name.startswith(_SHAPING)}
    if "num_stages" not in options:
        return kernel
    return kernel, *(tuple(part.items()) for part in (types, shape, options))


@cache
def sources_for(capability, is_complete):
    sources, ops = {}, set()
    for name, *options in JOBS + _OTHER_CODINGS * is_complete:
        for recorder in recorders_of(SHAPES[name], capability, *options):
            ops.update(map(type, recorder.largest))
            for tokens in recorder.prepared_sizes:
                for call in calls_of(recorder, tokens):
                    if isinstance(call, KernelCall):
                        source = source_of(call)
                        key = call.variant if is_complete else kind_of(source)
                        sources.setdefault(key, (name, source))
    with_kernels = {op for op, lowering in LOWERINGS.items() if lowering is not ranks.among_ranks}
    assert ops >= with_kernels, f"no shape has {with_kernels - ops}"
    modules = [module for module in vars(kernels).values() if type(module) is type(kernels)]
    everything = [one for module in modules for one in vars(module).values()]
    defined = {one for one in everything if getattr(one, "do_not_specialize", None)}
    left_out = defined - {source[0] for _, source in sources.values()}
    assert not (left_out and GPUS[capability].is_hopper), f"no shape has {left_out}"
    return [*sources.values(), *(("any model", source) for source in _UPKEEP)]


def stack_bytes(compiled):
    if "amdgcn" in compiled.asm:
        return int(re.search(r"private_segment_fixed_size: +(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def problem_of(kernel, types, constants, options, capability):
    signature = {name: types.get(name, "constexpr").rstrip("?") for name in kernel.arg_names}
    aligned = {
        (number,): [["tt.divisibility", 16]]
        for number, name in enumerate(kernel.arg_names)
        if re.fullmatch(r"\*\w+", types.get(name, ""))
    }
    source = ASTSource(kernel, signature, constants, aligned)
    gpu = GPUS[capability]
    target = GPUTarget("hip", capability, 64) if gpu.is_amd else GPUTarget("cuda", capability, 32)
    try:
        compiled = triton.compile(source, target, options)
    except Exception as problem:
        return str(problem.__cause__ or problem)[-600:]
    if compiled.metadata.shared > gpu.shared_bytes:
        return f"it takes {compiled.metadata.shared:,} bytes of shared memory"
    if (spilled := stack_bytes(compiled)) > _SINE_STACK_BYTES * (kernel.__name__ == "angles"):
        return f"it spills {spilled:,} bytes of registers"
    # A product that is left to plain multiplies keeps a blocked layout.
    if re.search(r"tt\.dot .*-> tensor<[^>]*#blocked", compiled.asm["ttgir"]):
        return "it has a product without tensor cores"
    return None


def check(job):
    capability, is_complete, number = job
    model, source = sources_for(capability, is_complete)[number]
    tile = {name: value for name, value in source[2].items() if name.startswith(_SHAPING)}
    problem = problem_of(*source, capability)
    return problem and f"{source[0].__name__} of {model} for {capability}, {tile}: {problem}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    named = {str(capability): capability for capability in GPUS}
    parser.add_argument("--capabilities", nargs="+", choices=named, default=[*named])
    parser.add_argument("--complete", action="store_true", help="every variant, not one of a kind")
    parser.add_argument("--only", default="", help="part of a kernel's name")
    options = parser.parse_args()
    jobs = [
        (capability, options.complete, number)
        for capability in map(named.get, options.capabilities)
        for number, (_, source) in enumerate(sources_for(capability, options.complete))
        if options.only in source[0].__name__
    ]
    with ProcessPoolExecutor() as pool:
        problems = [print(problem, flush=True) for problem in pool.map(check, jobs) if problem]
    print(f"Triton {triton.__version__}: {len(jobs) - len(problems)} of {len(jobs)} compile well")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()

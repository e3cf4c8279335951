import os
from importlib import import_module
from importlib.util import find_spec

# Test processes fill the cores already, and torch's idle threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A dry run of tests.gpu sets this, to "interpret" or to "dispatch". See tests/gpu/stand_in.py.
STAND_IN = os.environ.get("RITORNO_STAND_IN")
# The kernels' tests do without torch, which would take minutes to import under an emulator.
HAS_GPU = not STAND_IN and bool(find_spec("torch")) and import_module("torch").cuda.is_available()
INTERPRETS = not HAS_GPU and STAND_IN != "dispatch" and bool(find_spec("triton"))
# Before anything imports Triton, as transformers may: it reads this when kernels are defined.
os.environ["TRITON_INTERPRET"] = str(int(INTERPRETS))
if INTERPRETS:
    import_module("tests.support.races").shuffle_programs_and_flag_races()
if STAND_IN:
    import_module("tests.gpu.stand_in").install(INTERPRETS)

ALL_CASES = bool(os.environ.get("RITORNO_ALL_CASES"))  # As in `make test-all`.


def sampled(cases, stride):
    """Every so many of a sweep's cases, or all of them in `make test-all`."""
    return [*cases][:: 1 if ALL_CASES else stride]

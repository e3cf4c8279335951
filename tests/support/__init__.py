import os
from importlib import import_module
from importlib.util import find_spec

from tests.support.interpreter import patch_the_language_once_for_each_function

# The kernels' tests do without torch, which would take minutes to import under an emulator.
HAS_GPU = bool(find_spec("torch")) and import_module("torch").cuda.is_available()
# Before anything imports Triton, as transformers may: it reads this when kernels are defined.
os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"
if not HAS_GPU and find_spec("triton"):
    patch_the_language_once_for_each_function()

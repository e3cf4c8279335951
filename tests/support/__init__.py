import os
from importlib.util import find_spec

import torch

from tests.support.interpreter import patch_the_language_once_for_each_function

HAS_GPU = torch.cuda.is_available()
# Before anything imports Triton, as transformers may: it reads this when kernels are defined.
os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"
if not HAS_GPU and find_spec("triton"):
    patch_the_language_once_for_each_function()

import os
import shutil
from pathlib import Path

import pytest

from tests.support import namespace


@pytest.mark.skipif(not (shutil.which("ip") or os.environ.get("CI")), reason="needs iproute2")
def test_on_two_hosts():
    namespace.run_tests(Path(__file__).with_name("on_hosts.py"))

from pathlib import Path

from tests.support import namespace


def test_on_two_hosts():
    namespace.run_tests(Path(__file__).with_name("on_hosts.py"))

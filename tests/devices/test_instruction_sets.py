"""Which kernels are chosen."""

from types import SimpleNamespace

import pytest

from ritorno.core.errors import ConfigError
from ritorno.devices.cpu import backend
from ritorno.devices.cpu.backend import CpuBackend, default_instruction_set
from ritorno.devices.cpu.kernel_check import first_fault
from tests.support.device import INSTRUCTION_SETS


def test_the_environment_can_choose_the_instruction_set(monkeypatch):
    monkeypatch.setenv("RITORNO_ISA", "portable")
    assert CpuBackend(1).description == "cpu (portable, 1 threads)"
    monkeypatch.setenv("RITORNO_ISA", "mmx")
    with pytest.raises(
        ConfigError, match=r"'mmx'; with this build, this processor runs .*portable"
    ):
        CpuBackend(1)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_set_passes_the_check_at_start_up(name):
    assert first_fault(CpuBackend(1, name), CpuBackend(1, "portable")) is None


def faulty(change):
    class Faulty(CpuBackend):
        def read(self, buffer):
            values = super().read(buffer)()
            return lambda: values if "portable" in self.description else change(values)

    return Faulty


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda values: values, None),
        (lambda values: values[:, ::-1], "product with plain weights is wrong"),
        (lambda values: values * float("nan"), "product with plain weights is wrong"),
        (lambda values: values * (1 + 1e-6 * len(values)), "depends on the batch"),
        (lambda values: values * (1 + (values.shape[1] == 64)), "attention is wrong"),
    ],
)
def test_an_unproven_set_is_chosen_only_if_it_passes(monkeypatch, caplog, change, fault):
    first, *_, portable = backend._native.supported_instruction_sets()
    fields = {name: getattr(first, name) for name in dir(first) if not name.startswith("_")}
    unproven = SimpleNamespace(**fields | {"is_proven": False})
    monkeypatch.setattr(backend._native, "supported_instruction_sets", lambda: [unproven, portable])
    monkeypatch.setattr(backend, "CpuBackend", faulty(change))

    assert default_instruction_set.__wrapped__() == ("portable" if fault else first.name)
    assert [fault in message for message in caplog.messages] == [True] * bool(fault)


def test_a_build_for_another_processor_says_so(monkeypatch):
    monkeypatch.setattr(backend._native, "supported_instruction_sets", list)
    with pytest.raises(ConfigError, match="built for another processor"):
        default_instruction_set.__wrapped__()

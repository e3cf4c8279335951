"""How a family turns samples into frames, and writes them into a prompt."""

from dataclasses import dataclass

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.errors import CheckpointError
from ritorno.layers.audio import AudioShape

SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class PowerMels:
    """Whisper's frames: the logarithms of powers on Slaney's mel scale, near the loudest."""

    window: int
    hop: int
    least_samples: int = 0
    """Shorter audio is filled up with silence."""

    @classmethod
    def read(cls, settings: ModelConfig, least_samples: int = 0) -> "PowerMels":
        require_usual(settings, dither=0, padding_value=0)
        return cls(settings.size("n_fft", 400), settings.size("hop_length", 160), least_samples)


@dataclass(frozen=True)
class MagnitudeMels:
    """Gemma's frames: the logarithms of magnitudes on HTK's mel scale."""

    window: int
    hop: int
    transform: int
    """The length of the Fourier transform."""
    hertz: tuple[float, float]
    floor: float


@dataclass(frozen=True)
class AudioProcessor:
    shape: AudioShape
    mels: PowerMels | MagnitudeMels | None
    """With none, a frame is a run of samples."""
    token: int = 0
    """It fills the audio's positions in the prompt, and the template writes one where it goes."""
    fences: tuple[int, ...] = ()
    """The tokens before and after the audio, unless the template writes those itself."""
    is_one_item: bool = True
    """Whether the encoder must hear all of it at once, which limits its length."""


def require_usual(settings: ModelConfig, **usual: float | None) -> None:
    """Refuse a feature extractor that changes any of these settings, or the sample rate."""
    for key, value in (usual | {"sampling_rate": SAMPLE_RATE}).items():
        if settings.unchecked(key) not in (None, value):
            raise CheckpointError(f"{key} in {settings.file_name} can only be {value}")

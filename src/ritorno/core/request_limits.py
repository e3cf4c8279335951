"""The limits on what a client controls. docs/limits.md lists them."""

from ritorno.core.errors import RequestError

# Connections.
MAX_CONNECTIONS = 16_384
MAX_HEADER_BYTES = 64 << 10
MAX_IDLE_SECONDS = 75  # Longer than the 60 s for which common clients keep a connection.
MAX_UNREAD_SECONDS = 600

# A body, or a line of a batch file.
MAX_BODY_BYTES = 64 << 20
MAX_BODY_TEXT_BYTES = 16 << 20
MAX_BODY_SECONDS = 300
MAX_NESTING = 100
MAX_JSON_VALUES = 1 << 21
MAX_JSON_OBJECTS = 1 << 19  # Strings, keys, arrays and objects, which cost more than numbers.

# Fields.
MAX_PROMPTS = 1024
MAX_POOLED_TEXTS = 2048
MAX_CHOICES = 128
MAX_MESSAGES = 16_384
MAX_TOOLS = 2048
MAX_DOCUMENTS = 16_384
MAX_TOP_LOGPROBS = 20
MAX_LOGPROB_TOKENS = 256
MAX_LOGIT_BIASES = 1024
MAX_ALLOWED_TOKENS = 1 << 18
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256
MAX_STOP_TOKENS = 1024
MAX_STOP_STRINGS = 65_536
MAX_STOP_CHARACTERS = 1024
MAX_SALT_CHARACTERS = 1024
MAX_ECHOED_VALUES = 1 << 23

# A prompt's text may have so many characters for each token of the context, and always the least.
MAX_CHARACTERS_PER_TOKEN = 32
LEAST_TEXT_LIMIT = 1 << 20
MAX_REQUEST_TOKENS = 1 << 21  # Over all the prompts of one request.
MAX_COUNTED_TOKENS = 1 << 18  # For /tokenize, unless the context is longer.

# Grammars. The last three hold for compiling one, and for making each of its masks.
MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_GRAMMAR_CPU_SECONDS = 2
MAX_GRAMMAR_HEAP_BYTES = 128 << 20
MAX_GRAMMAR_STACK_BYTES = 32 << 20

# Images, video and audio.
MAX_MEDIA_BYTES = 48 << 20
MAX_MEDIA_FETCH_SECONDS = 20
MAX_IMAGE_PIXELS = 80_000_000  # Above the photos of phones, and below Pillow's own warning.
MAX_IMAGE_TOKENS = 16_384  # The most that Qwen2.5-VL's published settings give one image.
MAX_VIDEO_FRAMES = 1 << 20
MAX_VIDEO_PIXELS = 1 << 36  # Over all its frames, which must be decoded to reach the chosen ones.
MAX_SAMPLED_FRAMES = 2048
MAX_AUDIO_SECONDS = 3 * 3600
MAX_AUDIO_VALUES = 1 << 32  # Over all its channels, at its own rate.
MAX_FORM_FIELDS = 64

# All of a server's unfinished requests together.
MAX_QUEUED_REQUESTS = 4096
MAX_QUEUED_BODY_BYTES = 512 << 20
MAX_QUEUED_TEXT_BYTES = 2 << 30
MAX_QUEUED_MEDIA_BYTES = 4 << 30

MAX_STORED_RESPONSE_BYTES = 256 << 20


def require_at_most(name: str, count: int, limit: int, unit: str = "entries") -> None:
    if count > limit:
        raise RequestError(f"{name} has {count:,} {unit}; the limit is {limit:,}", name)

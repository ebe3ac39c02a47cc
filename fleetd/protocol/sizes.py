"""The largest size of each input. fleetd refuses anything larger."""

LINE_BYTES = 16 * 1024 * 1024
LINE_VALUES = 250_000
NESTING = 64
BATCH = 1000
BATCH_ANSWER_BYTES = 64 * 1024 * 1024
CONNECTIONS = 4096
CALLS_PER_CONNECTION = 10_000
PROMPT_CHARS = 2_000_000
ANSWER_CHARS = 10_000
ATTACHMENTS = 20
ATTACHMENT_BYTES = 32 * 1024 * 1024
ATTACHMENT_CHARS = 200_000
# These three bound all that an agent has not read yet, which goes into one request.
ATTACHED_CHARS = 400_000
ATTACHED_IMAGES = 20
ATTACHED_IMAGE_CHARS = 10_000_000  # of base64
INBOX_MESSAGES = 200
INBOX_CHARS = 4_000_000
SCHEMA_BYTES = 100_000
ENV_BYTES = 250_000
VARIABLE_BYTES = 130_000  # Linux allows 131,072, and fleetd adds to a few variables
VARIABLES = 2_000
PATHS = 200
NAME_CHARS = 64
ATTEMPTS = 16
WAKEUPS = 20
JOBS = 16
TOOL_RESULT_CHARS = 100_000
STEP_RESULT_BYTES = 400_000


def too_deep(value: object) -> bool:
    """Whether decoded JSON has more than NESTING levels."""
    level = [value]
    for _ in range(NESTING + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True

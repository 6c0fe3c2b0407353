"""Examples that turn out to be bad only when they are read, as in a corpus that was not scanned."""

from halfstep.runtime.errors import UsageError


class Unusable(UsageError):
    """A data set raises this for an example that training should leave out, and name.

    ``shard`` names the file that is at fault, if that holds many examples.
    """

    def __init__(self, example_id: str, cause: str, shard: str | None = None) -> None:
        super().__init__(example_id, cause, shard)
        self.shard = shard
        self.example_id = example_id
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.example_id} cannot be used: {self.cause}."

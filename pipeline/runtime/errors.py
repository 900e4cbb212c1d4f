"""The error that a user can fix."""

from collections.abc import Sequence


class UserError(Exception):
    """Its message is one line that names the cause and the way out.

    Example:
        >>> try:
        ...     Predictor.load("absent.safetensors")
        ... except UserError as error:
        ...     message = str(error)
    """

    def __reduce__(self) -> tuple:
        """Lets processes hand one another any subclass, whatever its `__init__` takes."""
        return Exception.__new__, (type(self), *self.args), vars(self)


def examples(names: Sequence[str]) -> str:
    """The first three of `names`, and a count of the rest."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")

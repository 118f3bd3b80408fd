"""The errors that reach a user as one message and an exit code."""


class DnspathError(Exception):
    """Something that the user can mend. The message says what happened and what to do."""

    exit_code = 4


class InputError(DnspathError):
    """A bad flag, file or folder. The message names the file, the line or key, and the mend."""

    exit_code = 2


class HarnessError(DnspathError):
    """The measurement could not be made here: no namespaces, a server that will not start, a full disk."""

"""Exception types."""


class SlimcError(Exception):
    """Base class of slimc's exceptions."""


class InputError(SlimcError, ValueError):
    """An argument, option or input file is invalid. The message names the cause and the fix. Exit status 2."""


class PassOrderError(InputError):
    """A plan lists a pass where its preconditions do not hold."""


class CompilerError(SlimcError):
    """An internal consistency check failed. Exit status 3."""


class PeerError(SlimcError):
    """Under torchrun, another rank has failed. Exit status 3."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error` for a note, with its type unless it is one of slimc's."""
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, SlimcError) else f"{type(error).__name__}: {line}"

"""The errors that a user sees, and the exit status of each."""

from enum import IntEnum


class ExitStatus(IntEnum):
    """The exit statuses of every command."""

    OK = 0
    PARITY_FAILED = 1
    BAD_INPUT = 2
    RUN_FAILED = 3
    INCONCLUSIVE = 4


class TwinrunError(Exception):
    """An error shown without a traceback. Its message gives the cause, then the fix."""

    status = ExitStatus.RUN_FAILED


class InputError(TwinrunError):
    """Bad input or set-up."""

    status = ExitStatus.BAD_INPUT


class RecordError(InputError, ValueError):
    """JSON does not have the fields or types of the record that it should hold."""


class UnfitDataError(InputError):
    """The Keras model's input spec or outputs rule out the default data."""


class RunError(TwinrunError):
    """A run began and could not finish."""


class WorkerLostError(RunError):
    """A worker died, raised or stalled, so a restart may get further."""


class StoppedError(TwinrunError):
    """A signal ended the run, so the command must not go on to another."""


class Float64UnavailableError(InputError):
    """The model does not compute in float64 throughout."""

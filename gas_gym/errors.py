"""The errors and warnings that gas_gym raises."""


class GASError(Exception):
    """Base of every error that names a cause and a fix."""


class GASValueError(GASError, ValueError):
    """An argument, a dataset or a file's content cannot be used."""


class GASFileError(GASError, OSError):
    """A file cannot be found, read or written."""


class GASDivergedError(GASError, FloatingPointError):
    """Training produced NaN or infinite values."""


class GASWarning(UserWarning):
    """The work goes on, but its result may not be what was meant."""


class TooLittleDataError(GASValueError):
    """The data is sound, but nothing happens in it that could be learned."""

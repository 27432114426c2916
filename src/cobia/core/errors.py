"""Every error that cobia raises. Each is a `cobia.Error` and also the built-in a caller would expect."""


class Error(Exception):
    """The base of all cobia's errors."""

    op: str | None = None  # Set on the way out by the function the user called.

    def __str__(self) -> str:
        message = super().__str__()
        return f"{self.op}: {message}" if self.op else message


class ArgumentError(Error, ValueError):
    """A shape or a value breaks a rule."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type or dtype."""


class OutOfRangeError(Error, IndexError):
    """An index or a dimension is out of range."""


class OutOfMemoryError(Error, MemoryError):
    """A device has too little memory left."""


class CudaError(Error, RuntimeError):
    """The driver or one of NVIDIA's libraries reported a failure."""


class LibraryError(Error, RuntimeError):
    """A library is missing or unusable. The message says where we looked and what to install."""


class TraceError(Error, RuntimeError):
    """A function did something that `compile` or `vjp` cannot follow."""


class DataDependentError(TraceError, RuntimeError):
    """A traced function read an array's values."""

    what = ""  # How it did.


class ExportError(ArgumentError, BufferError):
    """DLPack cannot give a tensor as the consumer asks."""


class TracedExportError(TraceError, BufferError):
    """A tensor that a transform follows cannot go to another library."""


class FileFormatError(Error, ValueError):
    """A file is not what it should be."""


class UnsupportedError(Error, NotImplementedError):
    """A valid model has an op, a dtype or a setting that cobia cannot run."""


class MissingFileError(Error, FileNotFoundError):
    """A file, a folder or a repository could not be found."""


class FileWriteError(Error, OSError):
    """A file could not be written."""

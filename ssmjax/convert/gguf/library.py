"""The optional gguf package."""

from types import ModuleType

from ssmjax.errors import UserError


def library() -> ModuleType:
    try:
        import gguf
    except ImportError as error:
        raise UserError("Writing GGUF needs the gguf package. Run: pip install gguf") from error
    return gguf

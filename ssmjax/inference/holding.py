from ssmjax.models.storage import cast_for_decoding as hold

__all__ = ["hold"]

"""transformers is optional, and slow to import, so it is imported on first use."""

from types import ModuleType

from moe_lightning.errors import UserError


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise UserError(
            "this needs the transformers library. Install it with: pip install 'moe-lightning[transformers]'"
        ) from error
    return transformers

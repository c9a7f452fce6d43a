from moe_lightning.runs.atomic import new_folder, require_free

__all__ = ["new_folder", "require_free"]

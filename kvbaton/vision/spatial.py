from kvbaton.multimodal.spatial import SCALE, SCHEMAS

__all__ = ["SCALE", "SCHEMAS"]

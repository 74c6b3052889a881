from kvbaton.multimodal.spatial import SCALE, SCHEMAS, read_answer, to_pixels

__all__ = ["SCALE", "SCHEMAS", "read_answer", "to_pixels"]

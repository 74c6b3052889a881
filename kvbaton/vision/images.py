from kvbaton.multimodal.images import decode

__all__ = ["decode"]

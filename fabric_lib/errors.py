"""The two ways to fail: a call raises, or a link closes."""


class FabricError(Exception):
    """A fabric cannot be opened, or a call to it is malformed."""


class LinkError(Exception):
    """Ends one link. It never reaches a caller: its text becomes the reason in `Closed`."""

"""The fabrics that run on libfabric (OFI): tcp, shm, verbs and efa."""

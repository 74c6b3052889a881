"""What the daemons share, and the front door."""

"""The trained networks: their designs, their weights files, and users' own classes."""

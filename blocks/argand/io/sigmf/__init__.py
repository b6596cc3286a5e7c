"""Reading SigMF recordings, archives and collections."""

"""What blocks are, what flows between them, and the threads that run them."""

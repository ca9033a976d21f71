"""Networks, their weight files, and fast paths for small ones."""

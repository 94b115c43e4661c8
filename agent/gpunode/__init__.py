"""One daemon that makes a GPU machine usable by a cluster. Public: `client` and `models`."""

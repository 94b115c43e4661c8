"""The DRA driver of one node: a client of its agent, a server to its kubelet."""

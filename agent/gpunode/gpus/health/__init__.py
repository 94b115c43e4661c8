"""Whether each GPU is well: fault events, polled checks and the verdict."""

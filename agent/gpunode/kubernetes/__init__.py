"""The adapters to Kubernetes: programs of their own, which need the `kubernetes` extra."""

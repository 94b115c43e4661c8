"""The `gpunode` command. It reaches a running agent only through the client."""

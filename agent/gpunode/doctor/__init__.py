"""`gpunode doctor`: examines a node, with its agent up or down, and changes nothing."""

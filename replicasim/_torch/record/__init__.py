"""Recording a PyTorch script's training steps.

On each rank, `watch` tells a listener of `events` what the script does. `job` starts the ranks and
collects their listeners' results, and needs no PyTorch.
"""

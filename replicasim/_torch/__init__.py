"""Running scripts that were written for `torchrun`. Only their ranks import PyTorch."""

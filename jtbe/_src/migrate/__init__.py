"""Moves specs, inputs and state between TorchRec and jtbe. Nothing here imports torch."""

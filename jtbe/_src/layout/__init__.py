"""The static description of a collection: its specs, stacks, arrays and placement on a mesh."""

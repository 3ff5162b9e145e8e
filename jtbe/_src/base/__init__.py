"""What every other package needs: argument checks, counters, random numbers and array helpers."""

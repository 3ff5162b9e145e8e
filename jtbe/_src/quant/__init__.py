"""Read-only tables for serving, behind `jtbe.quant`."""

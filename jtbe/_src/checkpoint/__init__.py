"""The files of a checkpoint, behind `jtbe.checkpoint`."""

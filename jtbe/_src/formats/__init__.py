"""How a row is stored: the codecs of the trainable formats, and FBGEMM's inference bytes."""

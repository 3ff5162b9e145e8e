"""The logger that all of jtbe writes to."""

import logging

logger = logging.getLogger("jtbe")

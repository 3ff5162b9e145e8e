"""Ids in every form that users give, and the two forms that the other packages work on."""

"""Ids in every form that users give, and the CSR and COO forms that the other packages work on."""

"""Any model as a torch module over encoded rows."""

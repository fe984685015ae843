"""The model as layer calls: who shares what, and running them."""

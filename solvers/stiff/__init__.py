"""What `BDF` and `Auto` need beside their formulas: the corrector, and telling what is stiff."""

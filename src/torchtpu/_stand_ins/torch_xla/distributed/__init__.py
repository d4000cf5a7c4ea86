"""Starting ranks, and feeding them."""

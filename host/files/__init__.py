"""The loader nodes' and the save node's work."""

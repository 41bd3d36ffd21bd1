"""Putting Octavo's nodes into a prompt and taking them out, for the menu commands and the setting."""

"""What the commands are made of: the private server, linking, diagnosis and the demo's run."""

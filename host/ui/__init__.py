"""What reaches the browser: text on nodes, warnings, progress and HTTP endpoints."""

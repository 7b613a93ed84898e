"""The command line: parses, prints, and turns errors into exit codes."""
